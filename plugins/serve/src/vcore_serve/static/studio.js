// Starts the page, and keeps it in step with the server.

import { $, api, parse, root } from "./api.js";
import { startComposer } from "./composer.js";
import { put, refresh, remove, showPreview } from "./gallery.js";

const RETRY_MILLISECONDS = 2000;
let events = null;
let started = false;

function showState(text, kind) {
  if ($("#state").textContent !== text) Object.assign($("#state"), { textContent: text, className: kind });
}

function onCreated(video) {
  put(video);
  document.getElementById(video.id)?.scrollIntoView({ block: "nearest" });
}

// A hidden tab lets go of its stream, since a browser has only six connections to a server.
async function keepUp() {
  if (document.hidden && started) return events?.close();
  try {
    const { data: models } = await api("v1/models");
    if (!started) startComposer(models, onCreated);
    started = true;
    $("#play").hidden = !models.some((model) => model.playable);
    const { id, workers } = models.find((model) => model.id === $("#model").value) ?? models[0];
    showState(workers ? `${id} is ready` : `Waiting for a worker with ${id}`, workers ? "good" : "");
  } catch {
    return showState("The server does not answer", "bad");
  }
  if (events && events.readyState !== EventSource.CLOSED) return;
  events = new EventSource(new URL("v1/events", root));
  let listed = null; // Events wait for the list, which may be older than they are.
  events.addEventListener("open", () => (listed = refresh().catch(() => events.close())));
  for (const [name, apply] of Object.entries({ video: put, preview: showPreview, deleted: ({ id }) => remove(id) })) {
    events.addEventListener(name, ({ data }) => listed.then(() => apply(parse(data))));
  }
}

const { dataset } = document.documentElement;
dataset.theme = localStorage.getItem("theme") ?? "";
$("#theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", (dataset.theme = next === system ? "" : next));
});

for (;;) {
  await keepUp();
  await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
}
