// The three plots. They draw only data that belongs to the displayed results.

import { computeRange, createLine, drawAxes } from "./axes.js";
import { $, createHtml, createSvg, formatNumber, setText } from "./dom.js";

const streamSelect = $("#stream");
/** Gains more than this below the strongest are clamped to the plot's lower bound. */
const GAIN_SPAN_DB = 40;
/** The symbol plots' axis limit and ticks, in units of the stream's RMS amplitude. */
const SYMBOL_AXIS_LIMIT = 2.3;
const SYMBOL_TICKS = [-2, -1, 0, 1, 2];
/** The space for tick labels, left of and below a symbol plot. */
const SYMBOL_MARGIN_PX = 18;

const createLegendKey = (className, text) =>
  createHtml("span", { class: `key ${className}` }, text);

const createModelKeys = (sides) =>
  sides.map(({ side, result }) => createLegendKey(side, result.metadata.model));

const createPointTitle = ({ snr_db, psnr_db }) =>
  createSvg("title", {}, `${psnr_db.toFixed(2)} dB at an SNR of ${formatNumber(snr_db)} dB`);

function drawCurves(sides) {
  const root = $("#curve svg");
  const allPoints = sides.flatMap(({ curve }) => curve.points);
  const slider = $("#snr");
  const psnrValues = allPoints.map((point) => point.psnr_db);
  const yRange = psnrValues.length ? computeRange(psnrValues) : [10, 40];
  const xRange = [Number(slider.min), Number(slider.max)];
  const { x, y } = drawAxes(root, { xRange, yRange, xLabel: "true SNR, dB", yLabel: "PSNR, dB" });
  const createPoint = (point) => {
    const geometry = { r: 2.5, cx: x(point.snr_db), cy: y(point.psnr_db) };
    const className = point.outage ? "point in-outage" : "point";
    return createSvg("circle", { class: className, ...geometry }, createPointTitle(point));
  };
  const createDiamond = (point) => {
    const d = `M${x(point.snr_db)} ${y(point.psnr_db) - 8}l8 8l-8 8l-8 -8z`;
    return createSvg("path", { class: "current", d }, createPointTitle(point));
  };
  const legend = createModelKeys(sides);
  if (sides.length) legend.push(createLegendKey("current", "current"));
  const assumedSnr = Number(sides[0]?.result.flags["assume-snr"]);
  if (assumedSnr >= xRange[0] && assumedSnr <= xRange[1]) {
    root.append(createLine("assumed", x(assumedSnr), y(yRange[0]), x(assumedSnr), y(yRange[1])));
    legend.push(createLegendKey("assumed", "assumed"));
  }
  if (allPoints.some((point) => point.outage)) legend.push(createLegendKey("in-outage", "outage"));
  for (const { side, curve, result } of sides) {
    const points = curve.points.map((point) => [x(point.snr_db), y(point.psnr_db)]).join(" ");
    root.append(
      createSvg(
        "g",
        { class: side },
        createSvg("polyline", { class: "line", points }),
        createDiamond(result.metadata),
        ...curve.points.map(createPoint),
      ),
    );
  }
  $("#curve .legend").replaceChildren(...legend);
  const descriptions = sides.map(({ curve, result }) => {
    const points = curve.points.map((point) => `${point.psnr_db.toFixed(1)} at ${point.snr_db}`);
    return `${result.metadata.model}: ${points.join(", ")}.`;
  });
  root.setAttribute("aria-label", ["PSNR against true SNR, in dB.", ...descriptions].join(" "));
}

function drawGains(metadata) {
  const root = $("#gains svg");
  const { true_db = [], estimated_db = [], note = "" } = metadata?.streams ?? {};
  const levels = metadata ? [...true_db, ...estimated_db, -metadata.snr_db] : [-10, 15];
  const minLevel = Math.min(Math.max(...levels) - GAIN_SPAN_DB, levels.at(-1));
  const yRange = computeRange(levels.map((level) => Math.max(level, minLevel)));
  const xRange = [0.5, Math.max(1, true_db.length) + 0.5];
  const { x, y } = drawAxes(root, { xRange, yRange, xLabel: "stream", yLabel: "power gain, dB" });
  const getClampedY = (level) => y(Math.max(level, yRange[0]));
  const halfWidth = Math.min(0.38 * Math.abs(x(1) - x(0)), 20);
  for (const [index, level] of true_db.entries()) {
    const attributes = {
      class: index === streamSelect.selectedIndex ? "bar selected" : "bar",
      x: x(index + 1) - halfWidth,
      y: getClampedY(level),
      width: 2 * halfWidth,
      height: y(yRange[0]) - getClampedY(level),
    };
    root.append(createSvg("rect", attributes, createSvg("title", {}, `${formatNumber(level)} dB`)));
  }
  for (const [index, level] of estimated_db.entries()) {
    const centreX = x(index + 1);
    const levelY = getClampedY(level);
    root.append(createLine("estimate", centreX - halfWidth, levelY, centreX + halfWidth, levelY));
  }
  if (metadata) {
    const noiseY = y(-metadata.snr_db);
    root.append(createLine("noise", x(xRange[0]), noiseY, x(xRange[1]), noiseY));
  }
  setText($("#gains .help"), note);
  const gains = `True: ${true_db.join(", ")}. Estimated: ${estimated_db.join(", ") || "none"}.`;
  root.setAttribute("aria-label", `Each stream's gain, in dB. ${gains}`);
}

function drawSymbols(side, metadata) {
  const root = $(`#symbols svg.${side}`);
  const { width, height } = root.getBoundingClientRect();
  const halfSize = Math.max((Math.min(width, height) - SYMBOL_MARGIN_PX) / 2 - 1, 0);
  const cx = (width + SYMBOL_MARGIN_PX) / 2;
  const cy = (height - SYMBOL_MARGIN_PX) / 2;
  const [left, right, top, bottom] = [cx - halfSize, cx + halfSize, cy - halfSize, cy + halfSize];
  const pixelsPerRms = halfSize / SYMBOL_AXIS_LIMIT;
  const pixelsPerUnit = pixelsPerRms / metadata?.streams.symbol_rms;
  // Real and imaginary parts are interleaved.
  const values = metadata?.streams.symbols[streamSelect.selectedIndex] ?? [];
  let d = "";
  for (let index = 0; index < values.length; index += 2) {
    const dx = values[index] * pixelsPerUnit;
    const dy = values[index + 1] * pixelsPerUnit;
    if (Math.max(Math.abs(dx), Math.abs(dy)) > halfSize) continue;
    d += `M${(cx + dx).toFixed(1)} ${(cy - dy).toFixed(1)}h0`;
  }
  const ticks = SYMBOL_TICKS.flatMap((value) => {
    const x = cx + value * pixelsPerRms;
    const y = cy - value * pixelsPerRms;
    return [
      createLine("grid", x, top, x, bottom),
      createLine("grid", left, y, right, y),
      createSvg("text", { class: "tick", x, y: bottom + 14 }, formatNumber(value)),
      createSvg("text", { class: "tick end", x: left - 3, y: y + 4 }, formatNumber(value)),
    ];
  });
  const size = 2 * halfSize;
  root.replaceChildren(
    createSvg("rect", { class: "grid", x: left, y: top, width: size, height: size, rx: 4 }),
    ...ticks,
    createSvg("path", { class: "scatter", d }),
    createSvg("text", { x: right - 5, y: cy - 5 }, "I"),
    createSvg("text", { x: cx + 9, y: top + 12 }, "Q"),
  );
  const source = metadata ? ` that ${metadata.model} received on stream ${streamSelect.value}` : "";
  root.setAttribute("aria-label", `Scatter plot of ${values.length / 2} symbols${source}`);
}

/** `sides` is [{ side, result, curve }] for the panels that have a result, the newest first. */
export function drawPlots(sides) {
  const newestMetadata = sides[0]?.result.metadata;
  const streamCount = newestMetadata?.streams.true_db.length ?? 1;
  if (streamSelect.length !== streamCount) {
    const selectedIndex = Math.min(Math.max(streamSelect.selectedIndex, 0), streamCount - 1);
    const options = Array.from({ length: streamCount }, (_, index) => new Option(index + 1));
    streamSelect.replaceChildren(...options);
    streamSelect.selectedIndex = selectedIndex;
  }
  const sortedSides = sides.toSorted((a, b) => a.side.localeCompare(b.side));
  drawCurves(sortedSides);
  drawGains(newestMetadata);
  for (const side of ["left", "right"]) {
    drawSymbols(side, sides.find((entry) => entry.side === side)?.result.metadata);
  }
  $("#symbols .legend").replaceChildren(...createModelKeys(sortedSides));
}

/** Call `redrawPlots` when a plot's size or the selected stream changes. */
export function initPlots(redrawPlots) {
  streamSelect.addEventListener("change", redrawPlots);
  new ResizeObserver(redrawPlots).observe($("#curve svg"));
}
