// The image to send: the file input, drop and paste handlers, and the original's panel.
//
// The file stays in the browser, and is uploaded with each request. The server also converts it for
// display, so that every format shows the pixels that the transmitter decodes.

import * as api from "./api.js";
import { $, createImageElement, releaseImageElement, setText, showProgress } from "./dom.js";

const panel = $("#original");
const errorElement = $("#file-problem");
let loadController, displayedImage;

/** Show that the file `name` waits for the web server or the link. null hides the notice. */
export function showQueuedFile(name) {
  setText($("#file-status"), name ? `${name} will be sent when the connection is restored.` : "");
}

/** Copy `file`, since a File becomes unreadable when it changes on disk. */
async function copyFile(file) {
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch {
    throw new Error(`${file.name}: the browser cannot read it as a file`);
  }
}

/**
 * Load `file` as { name, file, element, width, height }, retrying while the web server is down.
 * Returns undefined if it is invalid, which shows the error, or if a later call supersedes it.
 */
export async function loadImage(file, limits) {
  loadController?.abort();
  loadController = new AbortController();
  const { signal } = loadController;
  const { name } = file;
  const hideProgress = showProgress($(".progress", panel), "Reading");
  setText(errorElement, "");
  let wasQueued = false;
  try {
    if (file.size > limits.file_bytes) throw new Error(`${name}: ${limits.file_refusal}`);
    const copy = await copyFile(file);
    const { metadata, blob } = await api.retryWhileDown(
      () => api.convertToPng(name, copy, signal),
      () => {
        wasQueued = true;
        showQueuedFile(name);
      },
    );
    const element = await createImageElement(blob, `The original, ${name}`);
    if (signal.aborted) return void releaseImageElement(element);
    return { name, file: copy, element, width: metadata.width, height: metadata.height };
  } catch (error) {
    if (!signal.aborted) setText(errorElement, error.message);
  } finally {
    if (wasQueued) showQueuedFile(null);
    hideProgress();
  }
}

export function showImage(image) {
  const { name, file, element, width, height } = image;
  const downloadLink = $(".download", panel);
  releaseImageElement(displayedImage?.element);
  URL.revokeObjectURL(downloadLink.href);
  displayedImage = image;
  showQueuedFile(null);
  $(".layers", panel).replaceChildren(element);
  setText($(".name", panel), name);
  const valueCount = (3 * width * height).toLocaleString("en");
  setText($(".details", panel), `${width} × ${height} pixels · ${valueCount} colour values`);
  Object.assign(downloadLink, { href: URL.createObjectURL(file), download: name, hidden: false });
}

/** Call `onFile` with each file that the user chooses, drops or pastes. */
export function initFileInput(onFile) {
  const input = $("#file");
  const dropHint = $("#drop-hint");
  const handleFiles = (event, [file]) => {
    if (!file) return;
    event.preventDefault();
    onFile(file);
  };
  $("#choose").addEventListener("click", () => input.click());
  input.addEventListener("change", (event) => {
    handleFiles(event, input.files);
    input.value = ""; // so that the same file can be chosen again
  });
  addEventListener("paste", (event) => handleFiles(event, event.clipboardData.files));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dropHint.hidden = false;
  });
  addEventListener("dragleave", (event) => (dropHint.hidden ||= !event.relatedTarget));
  addEventListener("drop", (event) => {
    dropHint.hidden = true;
    handleFiles(event, event.dataTransfer.files);
  });
}
