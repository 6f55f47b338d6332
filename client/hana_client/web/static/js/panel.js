// One system's panel. `showResult` updates its image, metrics and command together, from one
// response.

import * as api from "./api.js";
import {
  $,
  cloneTemplate,
  createHtml,
  createImageElement,
  formatNumber,
  releaseImageElement,
  setText,
  showProgress,
} from "./dom.js";
import { addOptions, describeNonDefaultFlags } from "./settings.js";

const COPY_FEEDBACK_MS = 1500;
/** A download's object URL must outlive the browser's save dialog. */
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
const NO_BREAK_SPACE = "\u00a0";

export class Panel {
  /** The displayed transmission: { image, flags, metadata, blob, element }. */
  result = null;

  /** `onConnectionError` is called with the ApiError if a download finds the server down. */
  constructor(side, model, onConnectionError) {
    this.side = side;
    this.onConnectionError = onConnectionError;
    this.root = cloneTemplate("#system-panel");
    this.command = cloneTemplate("#command-line");
    this.select = Object.assign($("select", this.root), { name: side, id: side });
    this.select.setAttribute("aria-label", `System on the ${side}`);
    addOptions(this.select, [model]);
    this.#findElement(".viewport").setAttribute("aria-label", `Received image on the ${side}`);
    this.#findElement(".download").addEventListener("click", () => this.#downloadImage());
    $("button", this.command).addEventListener("click", () => this.#copyCommand());
    for (const element of [this.root, this.command]) element.classList.add(side);
    $("#images").append(this.root);
    $("#commands").append(this.command);
  }

  #findElement(selector) {
    return $(selector, this.root);
  }

  /** Transmit `image` with `flags`, and return the result for `showResult`. */
  async transmitImage(image, flags, signal) {
    const text = `Sending ${((image.width * image.height) / 1e6).toFixed(1)} megapixels`;
    const hideProgress = showProgress(this.#findElement(".progress"), text);
    try {
      const { metadata, blob } = await api.sendImage(image, flags, signal);
      const alt = `${image.name} as ${metadata.model} received it`;
      return { image, flags, metadata, blob, element: await createImageElement(blob, alt) };
    } finally {
      hideProgress();
    }
  }

  /** Display `result`, or clear the panel if it is null. */
  showResult(result) {
    const metadata = result?.metadata;
    const layers = this.#findElement(".layers");
    if (result && this.result) this.result.element.replaceWith(result.element);
    else if (!result) layers.replaceChildren();
    else {
      const attributes = { class: "under", alt: "", src: result.image.element.src };
      layers.replaceChildren(createHtml("img", attributes), result.element);
    }
    releaseImageElement(this.result?.element);
    this.result = result;
    this.showError("");
    setText(this.#findElement(".psnr"), result ? `${metadata.psnr_db.toFixed(2)} dB` : "");
    setText(this.#findElement(".cost"), result ? formatCost(metadata) : "");
    setText(this.#findElement(".details"), result ? formatCaption(result) : "");
    setText($("code", this.command), metadata?.command ?? "");
    const downloadButton = this.#findElement(".download");
    this.#findElement(".outage").hidden = !metadata?.outage;
    downloadButton.hidden = this.command.hidden = !result;
    if (!result) return;
    downloadButton.setAttribute("aria-label", `Download the image of ${metadata.model}`);
    $("button", this.command).setAttribute("aria-label", `Copy the command for ${metadata.model}`);
  }

  showError(message) {
    setText(this.#findElement(":scope > .problem"), message);
  }

  /** Mark whether the controls differ from the displayed result's flags. */
  setStale(isStale) {
    this.root.classList.toggle("stale", isStale);
  }

  /** The result as a sentence for screen readers. */
  get summary() {
    if (!this.result) return "";
    const { model, outage, psnr_db } = this.result.metadata;
    return `${model}: ${outage ? "outage, " : ""}PSNR ${psnr_db.toFixed(2)} dB.`;
  }

  async #downloadImage() {
    const { image, metadata, blob } = this.result;
    try {
      const png = blob.type === "image/png" ? blob : (await api.convertToPng(image.name, blob)).blob;
      const href = URL.createObjectURL(png);
      createHtml("a", { href, download: metadata.download_name }).click();
      setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
    } catch (error) {
      if (error.kind === "down") this.onConnectionError(error);
      else this.showError(error.message);
    }
  }

  async #copyCommand() {
    const [code, button] = this.command.children;
    try {
      await navigator.clipboard.writeText(code.textContent);
      setText(button, "Copied");
    } catch {
      // The Clipboard API is available only on loopback and over HTTPS.
      getSelection().selectAllChildren(code);
      setText(button, "Selected");
    }
    setText($("#announcer"), button.textContent);
    setTimeout(() => setText(button, "Copy"), COPY_FEEDBACK_MS);
  }
}

function formatCost({ bandwidth_ratio, latency_ms }) {
  const latency =
    latency_ms < 1000 ? `${latency_ms.toFixed(0)} ms` : `${(latency_ms / 1000).toFixed(1)} s`;
  return `PSNR · ratio 1/${Number((1 / bandwidth_ratio).toPrecision(3))} · ${latency}`;
}

/** Format the settings of a result, which may differ from the controls' current values. */
function formatCaption({ metadata, flags }) {
  const parts = [
    `${metadata.model}${metadata.tiled ? ", tiled" : ""}`,
    `${metadata.symbols.toLocaleString("en")} symbols`,
    `SNR ${formatNumber(metadata.snr_db)} dB`,
    ...(metadata.no_csi ? [] : [`σe² ${formatNumber(metadata.sigma_e2)}`]),
    `seed ${metadata.seed}`,
    ...describeNonDefaultFlags(flags),
  ];
  return parts.map((part) => part.replaceAll(" ", NO_BREAK_SPACE)).join(`${NO_BREAK_SPACE}· `);
}
