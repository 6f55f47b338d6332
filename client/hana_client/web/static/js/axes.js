// Axes for an <svg>, drawn at its current size so that text is never stretched.

import { createSvg, formatNumber } from "./dom.js";

const createScale =
  ([low, high], start, end) =>
  (value) =>
    start + ((value - low) / (high - low)) * (end - start);

/** Compute at most `maxCount` round values in [low, high]. */
function computeTicks([low, high], maxCount) {
  const span = high - low;
  const step = [1, 2, 5, 10, 20, 50, 100].find((size) => span / size < maxCount) ?? span;
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

/** Compute a range that contains `values`, with multiples of 5 as its bounds. */
export const computeRange = (values) => [
  5 * Math.floor(Math.min(...values) / 5 - 0.1),
  5 * Math.ceil(Math.max(...values) / 5 + 0.1),
];

export const createLine = (className, x1, y1, x2, y2) =>
  createSvg("line", { class: className, x1, y1, x2, y2 });

/** Replace `root`'s children with a labelled grid. Returns the scales from data to pixels. */
export function drawAxes(root, { xRange, yRange, xLabel, yLabel }) {
  const { width, height } = root.getBoundingClientRect();
  const em = parseFloat(getComputedStyle(root).fontSize);
  const [left, right, top, bottom] = [2.8 * em, width - 0.6 * em, 0.7 * em, height - 2.3 * em];
  const x = createScale(xRange, left, right);
  const y = createScale(yRange, bottom, top);
  const transform = `translate(${0.7 * em} ${(top + bottom) / 2}) rotate(-90)`;
  const createTick = (value, attributes) => createSvg("text", attributes, formatNumber(value));
  root.replaceChildren(
    ...computeTicks(yRange, 6).flatMap((value) => [
      createLine("grid", left, y(value), right, y(value)),
      createTick(value, { class: "end", x: left - 0.4 * em, y: y(value) + 0.27 * em }),
    ]),
    ...computeTicks(xRange, 10).map((value) => createTick(value, { x: x(value), y: bottom + em })),
    createSvg("text", { x: (left + right) / 2, y: height - 0.3 * em }, xLabel),
    createSvg("text", { transform }, yLabel),
  );
  return { x, y };
}
