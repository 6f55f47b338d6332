// One zoom and pan for all three images, and the switch to the error view.

import { $ } from "./dom.js";

const container = $("#images");
const ZOOM_STEP = 1.5;
/** The maximum zoom, in screen pixels per image pixel. */
const MAX_SCALE = 48;
const ARROW_DIRECTIONS = {
  ArrowLeft: [1, 0],
  ArrowRight: [-1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};
const ARROW_STEP_PX = 40;

let imageSize = { width: 3, height: 2 };
let zoom = 1; // 1 fits the whole image
let centre = { x: 0, y: 0 }; // the image's pixel at the centre of each viewport

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const getViewportRect = () => $(".viewport", container).getBoundingClientRect();
const getFitScale = (box) => Math.min(box.width / imageSize.width, box.height / imageSize.height);

function updateLayout() {
  const box = getViewportRect();
  const scale = zoom * getFitScale(box);
  for (const [axis, extent] of [
    ["x", "width"],
    ["y", "height"],
  ]) {
    const halfExtent = Math.min(box[extent] / scale, imageSize[extent]) / 2;
    centre[axis] = clamp(centre[axis], halfExtent, imageSize[extent] - halfExtent);
    container.style.setProperty(`--${extent}`, `${imageSize[extent] * scale}px`);
    const offset = Math.round(box[extent] / 2 - centre[axis] * scale);
    container.style.setProperty(`--${axis}`, `${offset}px`);
  }
  container.classList.toggle("zoomed", zoom > 1);
  // A fitted image that is only a little enlarged would get pixels of uneven sizes.
  container.classList.toggle("magnified", scale * devicePixelRatio >= (zoom > 1 ? 1 : 3));
}

/** Move the image by (dx, dy) screen pixels. */
function panBy(dx, dy) {
  const scale = zoom * getFitScale(getViewportRect());
  centre = { x: centre.x - dx / scale, y: centre.y - dy / scale };
  updateLayout();
}

/** Zoom by `factor` about the point at (dx, dy) from a viewport's centre. */
function zoomBy(factor, [dx, dy] = [0, 0]) {
  const fitScale = getFitScale(getViewportRect());
  const previousZoom = zoom;
  zoom = clamp(zoom * factor, 1, Math.max(1, MAX_SCALE / fitScale));
  panBy(dx * (1 - zoom / previousZoom), dy * (1 - zoom / previousZoom));
}

function addViewportListeners(viewport) {
  const pointers = new Map();
  const getOffset = ({ clientX, clientY }) => {
    const box = viewport.getBoundingClientRect();
    return [clientX - box.x - box.width / 2, clientY - box.y - box.height / 2];
  };
  const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1;

  viewport.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    viewport.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  });
  viewport.addEventListener("pointermove", (event) => {
    const previous = pointers.get(event.pointerId);
    if (!previous) return;
    pointers.set(event.pointerId, event);
    const other = [...pointers.values()].find((pointer) => pointer !== event);
    if (other) zoomBy(getDistance(event, other) / getDistance(previous, other), getOffset(other));
    else panBy(event.clientX - previous.clientX, event.clientY - previous.clientY);
  });
  viewport.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
  viewport.addEventListener("dblclick", (event) => zoomBy(zoom > 1 ? 0 : 4, getOffset(event)));
  viewport.addEventListener(
    "wheel",
    (event) => {
      // Over a fitted image the wheel scrolls the page. A trackpad's pinch comes with ctrlKey.
      if (zoom === 1 && !event.ctrlKey) return;
      event.preventDefault();
      zoomBy(ZOOM_STEP ** clamp(-event.deltaY / 50, -1, 1), getOffset(event));
    },
    { passive: false },
  );
  viewport.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP, 0: 0 }[event.key];
    const arrow = zoom > 1 && ARROW_DIRECTIONS[event.key];
    if (arrow) panBy(arrow[0] * ARROW_STEP_PX, arrow[1] * ARROW_STEP_PX);
    else if (factor !== undefined) zoomBy(factor);
    else return;
    event.preventDefault();
  });
}

function setErrorView(isEnabled) {
  container.classList.toggle("error", isEnabled);
  $("#show-error").setAttribute("aria-pressed", isEnabled);
  $("#show-received").setAttribute("aria-pressed", !isEnabled);
}

/** Fit an image of this size. A very wide or tall one is letterboxed, so that it can be zoomed. */
export function resetView({ width, height }) {
  imageSize = { width, height };
  zoom = 1;
  container.style.setProperty("--aspect", clamp(width / height, 2 / 3, 2));
  updateLayout();
}

export function initViewer() {
  container.querySelectorAll(".viewport").forEach(addViewportListeners);
  new ResizeObserver(updateLayout).observe($(".viewport", container));
  $("#zoom-in").addEventListener("click", () => zoomBy(ZOOM_STEP));
  $("#zoom-out").addEventListener("click", () => zoomBy(1 / ZOOM_STEP));
  $("#zoom-fit").addEventListener("click", () => zoomBy(0));
  $("#show-error").addEventListener("click", () => setErrorView(true));
  $("#show-received").addEventListener("click", () => setErrorView(false));
}
