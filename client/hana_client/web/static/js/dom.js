// DOM helpers. Strings are inserted only as text nodes, never as markup.

/** A request that ends sooner than this shows no progress bar. */
const PROGRESS_INTERVAL_MS = 600;

export const $ = (selector, root = document) => root.querySelector(selector);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const cloneTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

/** Set `element`'s text only if it differs: a screen reader would repeat an alert. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Format `value` with at most four significant digits and a Unicode minus sign. */
export const formatNumber = (value) =>
  String(Number(Number(value).toPrecision(4))).replace("-", "−");

/** Create a decoded <img> of `blob`, so that it is painted in the same frame as its metrics. */
export async function createImageElement(blob, alt) {
  const element = createHtml("img", { src: URL.createObjectURL(blob), alt });
  // decode() also rejects an image that exceeds the browser's decode cache, which still renders.
  await element.decode().catch(() => {});
  return element;
}

export const releaseImageElement = (element) => element && URL.revokeObjectURL(element.src);

/** Show a `.progress` element with the elapsed time. Returns the function that hides it. */
export function showProgress(element, text) {
  const startTime = performance.now();
  const timer = setInterval(() => {
    const elapsedSeconds = (performance.now() - startTime) / 1000;
    element.hidden = false;
    setText($("span", element), `${text}, ${elapsedSeconds.toFixed(0)} s`);
  }, PROGRESS_INTERVAL_MS);
  return () => {
    clearInterval(timer);
    element.hidden = true;
  };
}
