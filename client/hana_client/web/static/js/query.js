// Parses the URL's query string into control values. Every parameter is applied or reported.

const SWITCH_ON_VALUES = ["", "1", "true", "yes", "on"];
const SWITCH_OFF_VALUES = ["0", "false", "no", "off"];

/** Convert `text` to a value of `control`. Throws a RangeError that states what was expected. */
function parseValue(control, text) {
  if (control.type === "checkbox") {
    if (SWITCH_ON_VALUES.includes(text.toLowerCase())) return control.value;
    if (SWITCH_OFF_VALUES.includes(text.toLowerCase())) return "";
    throw new RangeError("expected 1 or 0");
  }
  if (control.closest(".slider")) {
    const number = text ? Number(text) : NaN;
    if (!Number.isFinite(number)) throw new RangeError("expected a number");
    if (control.name !== "snr" && number < 0) throw new RangeError("expected 0 or more");
    return String(number);
  }
  const allowsEmpty = control.placeholder || control.options?.[0].value === "";
  if (!text && !allowsEmpty) throw new RangeError("expected a value");
  return control.name === "fading" ? text.toLowerCase() : text;
}

/** Parse `search` into `values`, a Map by control name, and `errors`, a list of sentences. */
export function parseQuery(search, controls) {
  const values = new Map();
  const errors = [];
  for (const [name, text] of new URLSearchParams(search)) {
    const control = controls.find((candidate) => candidate.name === name);
    const alternative = { "sigma-e": "sigma-e2", "sigma-e2": "sigma-e" }[name];
    try {
      if (!control) {
        throw new RangeError(`expected one of ${controls.map((known) => known.name).join(", ")}`);
      }
      const value = parseValue(control, text.trim());
      if (values.has(alternative)) throw new RangeError(`${alternative} is already set`);
      if ((values.get(name) ?? value) !== value) throw new RangeError(`${name} is already set`);
      values.set(name, value);
    } catch (error) {
      errors.push(`The URL parameter ${name}=${text} is ignored: ${error.message}.`);
    }
  }
  return { values, errors };
}
