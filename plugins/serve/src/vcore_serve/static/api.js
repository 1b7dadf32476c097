// Talks to the server, and builds elements. Users' text only ever becomes a text node.

export const root = new URL("..", import.meta.url);

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const $ = (selector, within = document) => within.querySelector(selector);

export const button = (label, onclick, attributes = {}) => h("button", { type: "button", onclick, ...attributes }, label);

export const contentOf = (video, variant = "video") => new URL(`v1/videos/${video.id}/content?variant=${variant}`, root);

// A seed may be too large for a number, so it stays text.
export const parse = (text) => JSON.parse(text, (key, value, raw) => (key === "seed" && raw?.source) || value);

let signingIn = null;

function signIn() {
  return new Promise((resolve) => {
    const key = h("input", { id: "key", type: "password", required: true, autocomplete: "current-password" });
    const error = h("p", { class: "error", role: "alert" });
    async function onsubmit(event) {
      event.preventDefault();
      const headers = { Authorization: `Bearer ${key.value.trim()}` };
      const response = await fetch(new URL("session", root), { method: "POST", headers }).catch(() => null);
      if (response?.ok) resolve(dialog.remove());
      else error.textContent = "That is not this server's key.";
    }
    const field = h("div", { class: "field" }, h("label", { for: "key" }, "API key"), key, error);
    const form = h("form", { onsubmit }, h("h2", {}, "Sign in"), field, h("button", { class: "primary" }, "Continue"));
    const dialog = h("dialog", { class: "small", "aria-label": "Sign in", onclose: () => dialog.showModal() }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
}

// An error has the server's `status`, and its `fields` with a message for each.
export async function api(path, options = {}) {
  const response = await fetch(new URL(path, root), options).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.status === 401) {
    await (signingIn ??= signIn().then(() => (signingIn = null)));
    return api(path, options);
  }
  if (response.ok) return options.blob ? response.blob() : parse(await response.text());
  const { error } = await response.json().catch(() => ({ error: { message: `The server answered ${response.status}.` } }));
  throw Object.assign(new Error(error.message), { fields: error.fields, status: response.status });
}

export function toast(message, onDismiss = null) {
  const box = $("#toast");
  box.hidden = !message;
  $("span", box).textContent = message;
  $("button", box).onclick = () => (toast(""), onDismiss?.());
}
