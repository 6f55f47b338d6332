// The entry point: creates the two panels, connects the modules, and sends the sample image.

import * as api from "./api.js";
import { $ } from "./dom.js";
import * as original from "./original.js";
import * as plots from "./plots.js";
import { Session } from "./session.js";
import * as settings from "./settings.js";
import * as viewer from "./viewer.js";

const SAMPLE_NAME = "coffee.png";

const session = new Session({ left: "hana-plus", right: "avif-ldpc" });
const serverInfo = await api.retryWhileDown(api.getServerInfo, (error) =>
  session.handleConnectionError(error),
);
const sample = await (await fetch(SAMPLE_NAME)).blob();

async function openFile(file) {
  const image = await original.loadImage(file, serverInfo);
  if (image) session.setImage(image);
}

$("#theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const systemScheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || systemScheme) === "dark" ? "light" : "dark";
});
settings.initSettings(serverInfo, () => session.handleChange());
viewer.initViewer();
plots.initPlots(() => session.redrawPlots());
original.initFileInput(openFile);
session.handleChange();
await openFile(new File([sample], SAMPLE_NAME));
