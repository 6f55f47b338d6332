// Disables the choices that the selected systems do not support. The link holds the rules: it is
// asked about every choice that differs from the current settings in one control.

import * as api from "./api.js";
import { $, createHtml } from "./dom.js";
import { getControls, getFlags, values } from "./settings.js";

const SIDES = ["left", "right"];

/** List each <option> and each input's `data-probe` as { control, target, value }. */
function listChoices() {
  return getControls().flatMap((control) => {
    const { probe } = control.dataset;
    if (probe) return [{ control, target: control, value: probe }];
    return [...(control.options ?? [])].map((target) => ({ control, target, value: target.value }));
  });
}

function showReasons(control, disabledChoices) {
  const field = control.closest(".field");
  const previous = $(".reasons", field);
  if (!disabledChoices.length) return previous?.remove();
  const choicesByReason = Map.groupBy(disabledChoices, (choice) => choice.reason);
  const lines = [...choicesByReason].map(([reason, choices]) => {
    const labels = choices.map((choice) => choice.target.text).join(", ");
    return createHtml("p", {}, createHtml("b", {}, labels), ` – ${reason}`);
  });
  const summary = createHtml("summary", {}, `${disabledChoices.length} unavailable`);
  const attributes = { class: "reasons", ...(previous?.open && { open: "" }) };
  const reasons = control.options
    ? createHtml("details", attributes, summary, ...lines)
    : createHtml("p", attributes, `Unavailable: ${disabledChoices[0].reason}`);
  if (!previous) field.append(reasons);
  else if (!previous.isEqualNode(reasons)) previous.replaceWith(reasons);
}

/**
 * Query the link about the current settings for `image`.
 * Returns `choices` for `updateControls`, and `sides`: [{ flags, error }] for left and right.
 */
export async function checkAvailability(image, signal) {
  const choices = listChoices();
  const overrides = [{}, ...choices.map(({ control, value }) => ({ [control.name]: value }))];
  const candidates = overrides.flatMap((override) => SIDES.map((side) => getFlags(side, override)));
  const errors = await api.checkFlags(image, candidates, signal);
  for (const [index, choice] of choices.entries()) {
    // A side that is already rejected disables nothing, or no valid setting might be reachable.
    const offset = SIDES.length * (index + 1);
    const error = SIDES.map((_, side) => !errors[side] && errors[offset + side]).find(Boolean);
    const isInUse = choice.control === choice.target && values[choice.control.name] !== "";
    choice.reason = error && !isInUse ? error.message : "";
  }
  const sides = SIDES.map((_, side) => ({ flags: candidates[side], error: errors[side] }));
  return { choices, sides };
}

/** Disable each of `choices` that has a `reason`, and show the reasons under its control. */
export function updateControls(choices) {
  for (const { target, reason } of choices) {
    target.disabled = Boolean(reason);
    target.title = reason;
  }
  for (const [control, controlChoices] of Map.groupBy(choices, (choice) => choice.control)) {
    const disabledChoices = controlChoices.filter((choice) => choice.reason);
    showReasons(control, disabledChoices);
  }
}
