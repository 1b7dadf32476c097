// The form's controls, made from a model's JSON schema. Each has an `element`, `get` and `set`.

import { button, h } from "./api.js";

const LABELS = {
  image: "First frame",
  last_image: "Last frame",
  extend: "Video to extend",
  video: "Video to start from",
  num_inference_steps: "Steps",
  num_frames: "Frames",
  fps: "Frames a second",
  then: "Further shots, one prompt a line",
  lora: "LoRAs",
};
const ACCEPTED = { image: "image/*,.heic", video: "video/*,image/*", audio: "audio/*" };

export const labelOf = (name) => LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const asText = (value) => (typeof value === "object" && value ? JSON.stringify(value) : String(value ?? ""));

const optionsOf = (schema) => (schema.anyOf ?? [schema]).filter((option) => option.type !== "null");

function labelled(name, control, wide = false) {
  const label = h("label", { for: `field-${name}` }, labelOf(name));
  return h("div", { class: wide ? "field whole" : "field", "data-field": name }, label, control);
}

export function setting(name, schema, usual) {
  const [option] = optionsOf(schema);
  const attributes = { id: `field-${name}`, name, title: schema.description, placeholder: asText(usual) };
  const choices = option.enum ?? (option.type === "boolean" ? [true, false] : null);
  const lines = option.items?.type === "string";
  const long = lines || option.maxLength > 1000;
  let control;
  if (choices) {
    const first = h("option", { value: "" }, usual == null ? "Default" : `Default (${usual})`);
    control = h("select", attributes, first, choices.map((choice) => h("option", {}, String(choice))));
  } else if (long) {
    control = h("textarea", { ...attributes, rows: 2 });
  } else {
    const inputmode = { integer: "numeric", number: "decimal" }[option.type];
    control = h("input", { ...attributes, inputmode, autocomplete: "off", spellcheck: "false" });
  }
  let blanked = false; // An empty negative prompt differs from the model's own.
  control.addEventListener("input", () => (blanked = false));
  return {
    element: labelled(name, control, long),
    get() {
      const text = control.value.trim();
      if (!text) return blanked ? [""] : [];
      if (lines) return [JSON.stringify(text.split("\n").filter((line) => line.trim()))];
      // A phone's keypad may offer only a decimal comma.
      return [option.type === "number" ? text.replace(/^(\d+),(\d+)$/, "$1.$2") : control.value];
    },
    set(value) {
      blanked = value === "";
      control.value = lines && Array.isArray(value) ? value.join("\n") : asText(value);
    },
  };
}

export function loras(names) {
  const rows = names.map((name) => ({
    name,
    chosen: h("input", { type: "checkbox" }),
    strength: h("input", { placeholder: "1", inputmode: "decimal", "aria-label": `Strength of ${name}` }),
  }));
  const list = rows.map((row) => h("div", { class: "lora" }, h("label", {}, row.chosen, row.name), row.strength));
  return {
    element: h("fieldset", { class: "field whole", "data-field": "lora" }, h("legend", {}, labelOf("lora")), list),
    get: () => rows.filter((row) => row.chosen.checked).map((row) => `${row.name}:${row.strength.value || 1}`),
    set(value) {
      for (const row of rows) {
        const given = [value ?? []].flat().find((text) => text === row.name || text.startsWith(`${row.name}:`));
        row.chosen.checked = Boolean(given);
        row.strength.value = given?.slice(row.name.length + 1) ?? "";
      }
    },
  };
}

// Holds files, or finished videos as { id, name, picture }.
export function input(name, schema) {
  const several = optionsOf(schema).some((option) => option.type === "array");
  const picker = h("input", { id: `field-${name}`, type: "file", multiple: several, accept: ACCEPTED[schema.media] });
  const list = h("ul");
  let held = [];

  function item(file) {
    const kind = file.picture ? "image" : file.type.split("/")[0];
    const tag = { image: "img", video: "video" }[kind];
    const picture = tag && h(tag, { src: file.picture ?? URL.createObjectURL(file), alt: "" });
    const remove = () => (set(held.filter((other) => other !== file)), picker.focus());
    const cross = button("×", remove, { class: "quiet", "aria-label": `Remove ${file.name}` });
    return h("li", {}, picture, h("span", {}, file.name), cross);
  }
  function set(files) {
    for (const picture of list.querySelectorAll("[src^=blob]")) URL.revokeObjectURL(picture.src);
    held = files ?? [];
    list.replaceChildren(...held.map(item));
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }
  function add(files) {
    if (files.length) set(several ? [...held, ...files] : [files[0]]);
  }

  const hint = h("small", {}, several ? "Drop files, or choose some" : "Drop a file, or choose one");
  const zone = h("label", { class: "drop" }, picker, h("span", {}, labelOf(name)), hint);
  const element = h("div", { class: "field", "data-field": name }, zone, list);
  picker.addEventListener("change", () => (add([...picker.files]), (picker.value = "")));
  return { element, set, add, media: schema.media, get: () => held.map((file) => file.id ?? file) };
}
