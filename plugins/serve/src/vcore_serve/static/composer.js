// The form that starts jobs.

import { $, api, contentOf, h, toast } from "./api.js";
import * as controls from "./fields.js";

const MAIN = ["width", "height", "seconds", "seed"];
const APART = ["prompt", "model", "size", "input_reference"];
const NEED_AN_IMAGE = ["image", "last_image", "extend", "then"];
const RARE_INPUTS = ["latents", "video", "mask"];

const form = $("#composer");
let models = [];
let model = null;
let fields = {};

export const modelOf = (video) => models.find(({ id }) => id === video.model);
export const canExtend = (video) => (modelOf(video)?.takes_image ?? "never") !== "never";

function choose(id) {
  model = models.find((other) => other.id === id) ?? models[0];
  $("#model").value = model.id;
  $("#notice").hidden = !model.notice;
  $("#notice p").textContent = model.notice;
  const usual = { ...model.defaults, seed: "Random" };
  usual.seconds = +(usual.num_frames / usual.fps).toFixed(1);
  const places = { "#inputs": [], "#settings": [], "#more-inputs": [], "#more-settings": [] };
  fields = {};
  for (const name of new Set([...MAIN, "negative_prompt", "num_inference_steps", ...Object.keys(model.schema.properties)])) {
    const schema = model.schema.properties[name];
    const useless = name === "lora" ? !model.loras.length : model.takes_image === "never" && NEED_AN_IMAGE.includes(name);
    if (!schema || useless || APART.includes(name)) continue;
    if (schema.media) fields[name] = controls.input(name, schema);
    else fields[name] = name === "lora" ? controls.loras(model.loras) : controls.setting(name, schema, usual[name]);
    const main = schema.media ? !RARE_INPUTS.includes(name) : MAIN.includes(name);
    places[`#${main ? "" : "more-"}${schema.media ? "inputs" : "settings"}`].push(fields[name].element);
  }
  for (const [place, elements] of Object.entries(places)) $(place).replaceChildren(...elements);
  form.elements.shape[0].checked = true;
  clearErrors();
}

function applyShape() {
  const aspect = Number(form.elements.shape.value);
  const { side } = model.size_rule;
  const area = model.defaults.width * model.defaults.height;
  const fitted = (ratio) => (aspect ? side * Math.max(Math.round(Math.sqrt(area * ratio) / side), 1) : null);
  fields.width.set(fitted(aspect));
  fields.height.set(fitted(1 / aspect));
}

function clearErrors(within = form) {
  for (const error of within.querySelectorAll(".error")) error.remove();
  for (const control of within.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
}

function showErrors(error) {
  const placed = Object.entries(error.fields ?? {}).map(([name, message]) => {
    const shown = name === "num_frames" && !fields.num_frames.get().length ? "seconds" : name;
    return [$(`[data-field="${CSS.escape(shown)}"]:not([hidden])`, form), message];
  });
  const found = placed.filter(([field]) => field);
  if (!placed.length || found.length < placed.length) found.push([$('[data-field=""]', form), error.message]);
  for (const [field, message] of found.reverse()) {
    const id = `error-${field.dataset.field}`;
    field.append(h("p", { id, class: "error", role: "alert" }, message[0].toUpperCase() + message.slice(1)));
    field.closest("details")?.setAttribute("open", "");
    const control = $("input, textarea, select", field);
    control?.setAttribute("aria-invalid", "true");
    control?.setAttribute("aria-describedby", id);
    control?.focus();
  }
}

async function generate(onCreated) {
  const submit = $("#generate");
  if (submit.ariaDisabled === "true" || !model) return;
  submit.ariaDisabled = "true"; // `disabled` would lose the keyboard's place.
  clearErrors();
  const body = new FormData();
  body.set("model", model.id);
  body.set("prompt", $("#prompt").value);
  for (const [name, field] of Object.entries(fields)) for (const value of field.get()) body.append(name, value);
  try {
    for (let left = Number(form.elements.count.value); left > 0; left--) {
      const video = await api("v1/videos", { method: "POST", body });
      body.set("seed", (BigInt(video.settings.seed) + 1n) % 2n ** 64n);
      onCreated(video);
    }
  } catch (error) {
    showErrors(error);
  }
  submit.ariaDisabled = "false";
}

function fill(video, settings) {
  choose(video.model);
  $("#prompt").value = video.prompt;
  for (const [name, value] of Object.entries(settings)) {
    fields[name]?.set(value);
    fields[name]?.element.closest("details")?.setAttribute("open", "");
  }
  if (settings.width || settings.height) for (const shape of form.elements.shape) shape.checked = false;
  $("#prompt").focus();
}

export async function reuse(video) {
  fill(video, video.settings);
  const own = fields;
  const download = async (name) => {
    const blob = await api(`v1/videos/${video.id}/inputs/${name}`, { blob: true });
    return new File([blob], name, { type: /\.(png|jpe?g|webp|avif|gif)$/.test(name) ? "image/*" : blob.type });
  };
  for (const [name, files] of Object.entries(video.inputs)) {
    own[name]?.set(await Promise.all([files].flat().map(download)).catch((error) => toast(error.message)));
    own[name]?.element.closest("details")?.setAttribute("open", "");
  }
}

export function extend(video) {
  const { seed, strength, then, ...settings } = video.settings;
  fill(video, settings);
  fields.extend.set([{ id: video.id, name: video.prompt, picture: contentOf(video, "thumbnail") }]);
  $("#prompt").select();
}

// A file goes to the input that it is dropped on, or else to the first of its kind.
function take(files, target) {
  const inputs = Object.values(fields).filter((field) => field.media);
  const aimedAt = inputs.find((field) => field.element.contains(target));
  const field = aimedAt ?? inputs.find(({ media }) => media === "any" || files[0].type.startsWith(media));
  if (!field) return toast(`${model.id} takes no such file.`);
  field.add(files);
  field.element.closest("details")?.setAttribute("open", "");
}

function listenForFiles() {
  const over = (event) => {
    for (const zone of form.querySelectorAll(".drop")) zone.classList.toggle("over", zone.contains(event?.target ?? null));
    document.body.classList.toggle("dragging", Boolean(event));
  };
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && (event.preventDefault(), over(event)));
  addEventListener("dragleave", () => over(null));
  for (const type of ["drop", "paste"]) {
    addEventListener(type, (event) => {
      const files = [...(event.dataTransfer ?? event.clipboardData).files];
      over(null);
      if (files.length) event.preventDefault(), take(files, event.target);
    });
  }
}

export function startComposer(served, onCreated) {
  models = served;
  $("#model").replaceChildren(...models.map(({ id }) => h("option", {}, id)));
  $('[data-field="model"]').hidden = models.length < 2;
  choose(localStorage.getItem("model"));
  $("#model").addEventListener("change", ({ target }) => (localStorage.setItem("model", target.value), choose(target.value)));
  $("#shapes").addEventListener("change", applyShape);
  $("#clear").addEventListener("click", () => choose(model.id));
  form.addEventListener("input", ({ target }) => {
    if (target.closest("[data-field]")) clearErrors(target.closest("[data-field]"));
    if (["width", "height"].includes(target.name)) for (const shape of form.elements.shape) shape.checked = false;
    const rival = { seconds: "num_frames", num_frames: "seconds" }[target.name];
    if (rival) fields[rival].set(null);
  });
  form.addEventListener("submit", (event) => (event.preventDefault(), generate(onCreated)));
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.preventDefault(), form.requestSubmit();
  });
  listenForFiles();
}
