// The form, as flags of `hana-client send` and as the page's URL.
//
// A control's name is its flag, and an empty value omits the flag. The exceptions are `left` and
// `right`, each of which is `--model` for one side.

import { $, createHtml, formatNumber, setText } from "./dom.js";
import { parseQuery } from "./query.js";

/** Safari rejects more than 100 URL changes in ten seconds. */
const URL_DEBOUNCE_MS = 150;

const form = $("#settings");
const lockSwitch = $("#lock");
const assumedInputs = [$("#assume-snr"), $("#assume-sigma-e2")];
const deviationSlider = $("#sigma-e");
/** Holds a URL's `sigma-e2`, which overrides `deviationSlider` until that moves. */
const varianceInput = $("#sigma-e2");
let urlTimer, lastEditedControl, ofdmModels;
/** Each control's value by name, as of the last change event. Uncommitted text is excluded. */
export let values = {};

export const getControls = () => [...form.elements].filter((control) => control.name);

const getValue = (control) =>
  control.type === "checkbox" && !control.checked ? "" : control.value.trim();

/** Read at load, since the user may edit a control before the server answers. */
const defaults = new Map(getControls().map((control) => [control, getValue(control)]));

const getErrorVariance = () => Number(varianceInput.value || deviationSlider.valueAsNumber ** 2);

/** Add each of `optionValues` that `select` lacks. */
export function addOptions(select, optionValues) {
  const existing = new Set([...select.options].map((option) => option.value));
  for (const value of optionValues) if (!existing.has(value)) select.add(new Option(value, value));
}

/** Set `control` to `value`, extending its options or range instead of rounding. */
function setValue(control, value) {
  if (control.type === "checkbox") return void (control.checked = value === control.value);
  if (control.options) addOptions(control, [value]);
  if (control.type === "range") {
    control.min = Math.min(control.min, Math.floor(value));
    control.max = Math.max(control.max, Math.ceil(value));
    control.value = value;
    if (control.valueAsNumber !== Number(value)) control.step = "any";
  }
  control.value = value;
}

/** Selecting a flat channel model clears the 3GPP settings, which would make it invalid. */
function addImpliedChanges(changes) {
  if (!changes.fading || ofdmModels.includes(changes.fading)) return changes;
  const cleared = [...$("#ofdm").elements].map((control) => [control.name, ""]);
  return { ...Object.fromEntries(cleared), ...changes };
}

/** Get the flags for `side`, with the controls' values replaced by `overrides`. */
export function getFlags(side, overrides = {}) {
  const { left, right, ...shared } = { ...values, ...addImpliedChanges(overrides) };
  const flags = { model: side === "left" ? left : right, ...shared };
  if (flags["no-csi"] || flags["sigma-e2"]) flags["sigma-e"] = "";
  if (flags["no-csi"]) flags["sigma-e2"] = "";
  return Object.fromEntries(Object.entries(flags).filter(([, value]) => value !== ""));
}

/** Describe each of `flags` that differs from its default, by its control's `data-caption`. */
export function describeNonDefaultFlags(flags) {
  return getControls()
    .filter((control) => control.dataset.caption && control.name in flags)
    .filter((control) => flags[control.name] !== defaults.get(control))
    .map((control) => control.dataset.caption.replace("{}", () => flags[control.name]));
}

/** Show an ApiError under the control that causes it, and reveal that control. null hides it. */
export function showSettingError(error) {
  const previous = $("#setting-problem");
  if (previous?.textContent === error?.message) return;
  previous?.remove();
  $("[aria-invalid]")?.removeAttribute("aria-invalid");
  if (!error) return;
  const causes = getControls().filter((control) => error.settings.includes(control.name));
  const control = causes.includes(lastEditedControl) ? lastEditedControl : causes.at(-1);
  const attributes = { id: "setting-problem", class: "problem", role: "alert" };
  const element = createHtml("p", attributes, error.message);
  (control?.closest(".field") ?? $("#sliders")).append(element);
  control?.setAttribute("aria-invalid", "true");
  element.closest("details")?.setAttribute("open", "");
  element.scrollIntoView({ block: "nearest" });
}

function showSliderValue(id, text) {
  setText($(`#${id}-shown`), text);
  $(`#${id}`).setAttribute("aria-valuetext", text);
}

function updateSliders() {
  const variance = getErrorVariance();
  const errorText = `σe ${formatNumber(Math.sqrt(variance))} · σe² ${formatNumber(variance)}`;
  deviationSlider.disabled = Boolean(values["no-csi"]);
  showSliderValue("snr", `${formatNumber(values.snr)} dB`);
  showSliderValue("sigma-e", deviationSlider.disabled ? "no CSI feedback" : errorText);
  const [assumedSnr, assumedVariance] = assumedInputs.map(getValue);
  const assumed = [assumedSnr && `${assumedSnr} dB`, assumedVariance && `σe² ${assumedVariance}`]
    .filter(Boolean)
    .join(" and ");
  lockSwitch.checked = Boolean(assumed);
  setText(
    $("#lock-help"),
    assumed
      ? `Assumed: ${assumed}. Now lower the true SNR.`
      : "Both ends use the true values.",
  );
}

/** Read the controls into `values`, and update the labels and the URL. */
function readControls() {
  values = Object.fromEntries(getControls().map((control) => [control.name, getValue(control)]));
  updateSliders();
  const modified = getControls()
    .filter((control) => getValue(control) !== defaults.get(control))
    .filter((control) => !(control === deviationSlider && varianceInput.value));
  const advancedCount = modified.filter((control) => control.closest("#more")).length;
  setText($("#more-count"), advancedCount ? `(${advancedCount} set)` : "");
  const query = new URLSearchParams(modified.map((control) => [control.name, getValue(control)]));
  const url = query.size ? `?${query}` : location.pathname;
  clearTimeout(urlTimer);
  urlTimer = setTimeout(() => history.replaceState(null, "", url), URL_DEBOUNCE_MS);
}

/** Set every control but `preservedNames` to its value in `search`, or else to its default. */
function loadQuery(search, preservedNames = []) {
  const query = parseQuery(search, getControls());
  for (const control of getControls()) {
    if (preservedNames.includes(control.name)) continue;
    setValue(control, query.values.get(control.name) ?? defaults.get(control));
  }
  if (varianceInput.value) setValue(deviationSlider, Math.sqrt(getErrorVariance()).toFixed(2));
  setText($("#url-problem"), query.errors.join(" "));
}

/**
 * Load the settings from the URL, and call `onChange` whenever they change.
 * `fading` names the channel models, and `ofdm` those of 3GPP.
 */
export function initSettings({ fading, ofdm }, onChange) {
  addOptions($("#fading"), fading);
  ofdmModels = ofdm;
  for (const control of getControls()) {
    if (!defaults.has(control)) defaults.set(control, getValue(control));
  }
  for (const help of form.querySelectorAll("#more .field .help")) {
    const control = $("input", help.parentElement);
    help.id = `${control.id}-help`;
    control.setAttribute("aria-describedby", help.id);
  }
  const handleEdit = (control) => {
    lastEditedControl = control;
    if (control === deviationSlider) varianceInput.value = "";
    setText($("#url-problem"), "");
    readControls();
    onChange();
  };
  // A slider applies on every input event; a text field applies when its value is committed.
  form.addEventListener("input", ({ target }) => target.type === "range" && handleEdit(target));
  form.addEventListener("change", ({ target }) => {
    if (!target.name) return;
    const { [target.name]: _, ...implied } = addImpliedChanges({ [target.name]: target.value });
    for (const [name, value] of Object.entries(implied)) setValue(form.elements[name], value);
    handleEdit(target);
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  lockSwitch.addEventListener("change", () => {
    // With ageing or quantisation, both ends assume the total error variance, which is not σe².
    const { fading, "feedback-bits": feedbackBits, "no-csi": isOpenLoop } = getFlags("left");
    const hasOnlyEstimationError = !(ofdmModels.includes(fading) || feedbackBits || isOpenLoop);
    const variance = Number(getErrorVariance().toPrecision(4));
    assumedInputs[0].value = lockSwitch.checked ? values.snr : "";
    assumedInputs[1].value = lockSwitch.checked && hasOnlyEstimationError ? variance : "";
    handleEdit(lockSwitch);
  });
  $("#new-seed").addEventListener("click", () => {
    $("#seed").value = Math.floor(Math.random() * 1e6);
    handleEdit($("#seed"));
  });
  // An experiment is a plain link, applied here without a reload, which would discard the image.
  $("nav").addEventListener("click", (event) => {
    if (!event.target.search || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    loadQuery(event.target.search, ["left", "right", "seed"]);
    handleEdit(null);
  });
  const edited = getControls().filter((control) => getValue(control) !== defaults.get(control));
  loadQuery(location.search, edited.map((control) => control.name));
  readControls();
}
