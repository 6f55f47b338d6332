// The scheduler of requests to the link.
//
// There is one request in flight, and no queue. Whenever it ends, `#selectJob` compares the
// displayed results with the controls' current values, so the latest setting wins. A new image
// aborts the request in flight.

import * as api from "./api.js";
import { checkAvailability, updateControls } from "./availability.js";
import { Curve } from "./curve.js";
import { $, releaseImageElement, setText } from "./dom.js";
import * as original from "./original.js";
import { Panel } from "./panel.js";
import { drawPlots } from "./plots.js";
import * as settings from "./settings.js";
import { resetView } from "./viewer.js";

/** A sweep request would delay a slider's next move, so sweeps start after this idle time. */
const IDLE_DELAY_MS = 500;
const HEALTH_CHECK_INTERVAL_MS = 5000;
/** A sweep of a larger image takes minutes, so it runs only on request. */
const MAX_AUTO_SWEEP_PIXELS = 2e6;

const isEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const isLarge = (image) => Boolean(image) && image.width * image.height > MAX_AUTO_SWEEP_PIXELS;

export class Session {
  #sides; // [{ panel, answeredFlags, elapsedMs, curve }]; answered by a result or a rejection
  #image = null;
  #imageController = new AbortController(); // aborts the requests for #image
  #queuedImage = null; // held while the link is down, so that the last results stay displayed
  #systems = null; // the link's model names; null while it is down
  #checkedKey = null; // `#buildCheckKey()` at the last availability check
  #hasSettingError = false; // at the last availability check
  #newestSide = null;
  #lastChangeTime = 0;
  #lastResponseTime = -Infinity;
  #isRunning = false;
  #timer;

  /** `defaultModels` maps "left" and "right" to each panel's initial model. */
  constructor(defaultModels) {
    this.#sides = Object.entries(defaultModels).map(([side, model]) => ({
      panel: new Panel(side, model, (error) => this.handleConnectionError(error)),
      answeredFlags: null,
      elapsedMs: 0,
      curve: null,
    }));
  }

  setImage(image) {
    releaseImageElement(this.#queuedImage?.element);
    this.#queuedImage = image;
    if (this.#systems || !this.#image) this.#activateQueuedImage();
    else original.showQueuedFile(image.name);
    this.handleChange();
  }

  handleChange() {
    this.#lastChangeTime = performance.now();
    this.#markStalePanels();
    this.#runJobs();
  }

  /** Show `error` until the next successful health check. */
  handleConnectionError(error) {
    if (!(error instanceof api.ApiError)) reportError(error);
    this.#systems = null;
    setText($("#link-problem"), error.message);
  }

  redrawPlots() {
    const sides = this.#sides.filter(({ panel }) => panel.result);
    if (sides[1] === this.#newestSide) sides.reverse();
    drawPlots(sides.map(({ panel: { side, result }, curve }) => ({ side, result, curve })));
  }

  #activateQueuedImage() {
    const image = this.#queuedImage;
    if (isLarge(image) !== isLarge(this.#image)) $("#sweep").checked = !isLarge(image);
    this.#imageController.abort();
    this.#imageController = new AbortController();
    this.#image = image;
    this.#queuedImage = this.#checkedKey = null;
    for (const side of this.#sides) {
      side.answeredFlags = side.curve = null;
      side.panel.showResult(null);
    }
    original.showImage(image);
    resetView(image);
    this.redrawPlots();
  }

  #isCurrent({ panel }) {
    return isEqual(panel.result?.flags, settings.getFlags(panel.side));
  }

  #markStalePanels() {
    for (const side of this.#sides) side.panel.setStale(!this.#isCurrent(side));
  }

  async #runJobs() {
    if (this.#isRunning) return;
    this.#isRunning = true;
    clearTimeout(this.#timer);
    try {
      for (let job; (job = this.#selectJob()); this.#lastResponseTime = performance.now()) {
        const { signal } = this.#imageController;
        await job(signal).catch(
          (error) => error === signal.reason || this.handleConnectionError(error),
        );
      }
    } finally {
      this.#isRunning = false;
      this.#timer = setTimeout(() => this.#runJobs(), IDLE_DELAY_MS);
    }
  }

  /** Select the next job, an async function of an AbortSignal. Returns a falsy value if idle. */
  #selectJob() {
    const sinceResponseMs = performance.now() - this.#lastResponseTime;
    if (!this.#systems) return sinceResponseMs > api.RETRY_INTERVAL_MS && (() => this.#checkLink());
    if (!this.#image) return null;
    if (this.#checkedKey !== this.#buildCheckKey()) return (signal) => this.#checkSettings(signal);
    // While a slider moves, the sides get equal link time, so a faster system updates more often.
    const [side] = this.#sides
      .filter(({ panel, answeredFlags }) => !isEqual(answeredFlags, settings.getFlags(panel.side)))
      .sort((a, b) => a.elapsedMs - b.elapsedMs);
    if (side) return (signal) => this.#sendImage(side, signal);
    for (const idleSide of this.#sides) idleSide.elapsedMs = 0;
    if (performance.now() - this.#lastChangeTime < IDLE_DELAY_MS || document.hidden) return null;
    const [curve] = this.#sides
      .filter((entry) => this.#isCurrent(entry) && entry.curve.nextSnr !== undefined)
      .map((entry) => entry.curve)
      .sort((a, b) => a.points.length - b.points.length);
    if (curve && $("#sweep").checked) return (signal) => this.#extendCurve(curve, signal);
    return sinceResponseMs > HEALTH_CHECK_INTERVAL_MS && (() => this.#checkLink());
  }

  /** Serialize the settings that availability depends on: the sliders only if one may be invalid. */
  #buildCheckKey() {
    const values = settings
      .getControls()
      .filter((control) => this.#hasSettingError || !control.closest("#sliders"))
      .map((control) => settings.values[control.name]);
    return JSON.stringify([this.#systems, values]);
  }

  async #checkLink() {
    const { systems, version, device } = await api.getLinkInfo();
    // After a reconnection, the link may serve other weights.
    if (!this.#systems) this.#checkedKey = null;
    for (const side of this.#sides) {
      settings.addOptions(side.panel.select, systems);
      if (!this.#systems && !this.#isCurrent(side)) side.answeredFlags = null;
    }
    this.#systems = systems;
    setText($("#link-problem"), "");
    setText($("#about"), `hana-jscc ${version}, on ${device}`);
    if (this.#queuedImage) this.#activateQueuedImage();
  }

  async #checkSettings(signal) {
    const key = this.#buildCheckKey();
    const valuesAtRequest = settings.values;
    const availability = await checkAvailability(this.#image, signal).catch(catchRejection);
    if (signal.aborted || key !== this.#buildCheckKey()) return;
    this.#checkedKey = key;
    if (availability instanceof api.ApiError) return; // the send request reports the cause
    const { choices, sides } = availability;
    updateControls(choices);
    for (const [index, { flags, error }] of sides.entries()) {
      const side = this.#sides[index];
      if (error) this.#showRejection(side, flags, error);
      else if (!isEqual(flags, side.answeredFlags)) side.panel.showError("");
    }
    this.#hasSettingError = sides.some(({ error }) => error?.kind === "setting");
    if (valuesAtRequest === settings.values || !this.#hasSettingError) {
      this.#checkedKey = this.#buildCheckKey();
    }
  }

  /** An invalid value leaves both results displayed. A system's rejection clears its side. */
  #showRejection(side, flags, error) {
    side.answeredFlags = flags;
    settings.showSettingError(error.kind === "setting" ? error : null);
    if (error.kind === "setting") return side.panel.showError("");
    side.curve = null;
    side.panel.showResult(null);
    side.panel.showError(error.message);
    this.#refreshDisplay();
  }

  async #sendImage(side, signal) {
    const { panel } = side;
    const image = this.#image;
    const flags = settings.getFlags(panel.side);
    if (this.#isCurrent(side)) {
      // An invalid value was reverted.
      side.answeredFlags = flags;
      return settings.showSettingError(null);
    }
    const startTime = performance.now();
    const result = await panel.transmitImage(image, flags, signal).catch(catchRejection);
    if (signal.aborted) return releaseImageElement(result.element);
    side.elapsedMs += performance.now() - startTime;
    if (result instanceof api.ApiError) return this.#showRejection(side, flags, result);
    side.answeredFlags = flags;
    settings.showSettingError(null);
    if (!side.curve?.matchesRequest(image, flags)) side.curve = new Curve(image, flags);
    side.curve.addPoint(result.metadata);
    panel.showResult(result);
    this.#newestSide = side;
    this.#refreshDisplay();
  }

  #refreshDisplay() {
    this.#markStalePanels();
    this.redrawPlots();
    const isAnswered = ({ panel, answeredFlags }) =>
      isEqual(answeredFlags, settings.getFlags(panel.side));
    if (this.#sides.every(isAnswered)) {
      setText($("#announcer"), this.#sides.map(({ panel }) => panel.summary).join(" "));
    }
  }

  async #extendCurve(curve, signal) {
    const snr = curve.nextSnr;
    const flags = { ...curve.flags, snr };
    const metadata = await api.scoreImage(curve.image, flags, signal).catch(catchRejection);
    if (metadata instanceof api.ApiError) curve.skipPoint(snr);
    else curve.addPoint(metadata);
    this.redrawPlots();
  }
}

/** Return `error` if it is a rejection of the request. Rethrow aborts and connection errors. */
function catchRejection(error) {
  if (error instanceof api.ApiError && error.kind !== "down") return error;
  throw error;
}
