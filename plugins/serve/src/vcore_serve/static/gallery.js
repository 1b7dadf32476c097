// The videos, newest first. Ids sort by time.

import { $, api, button, contentOf, h, toast } from "./api.js";
import { canExtend, extend, modelOf, reuse } from "./composer.js";
import { closeViewer, compare, view } from "./viewer.js";

const PAGE = 24;
const ORDER = { queued: 0, in_progress: 1, completed: 2, failed: 2 };
const STAGES = { load: "Loading the model", start: "Starting", denoise: "Denoising", decode: "Decoding", encode: "Saving" };
const STILL = matchMedia("(prefers-reduced-motion: reduce)");

const list = $("#gallery");
const cards = new Map();
const deleted = new Set();
let oldest = null; // The id at which the pages so far end, if there are more.
let picked = null;

const isFinished = (video) => ORDER[video.status] === 2;

function timeLeft(seconds) {
  if (seconds == null) return "";
  return seconds < 90 ? `${Math.max(Math.ceil(seconds), 1)} s left` : `${Math.round(seconds / 60)} min left`;
}

async function discard(video) {
  if (video.status === "completed" && !confirm("Delete this video for good?")) return;
  try {
    await api(`v1/videos/${video.id}`, { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) return toast(error.message);
  }
  closeViewer();
  remove(video.id);
}

function pick(video) {
  const first = picked;
  picked = first ? null : video;
  for (const [id, { element }] of cards) element.classList.toggle("picked", id === picked?.id);
  toast(picked ? "Choose a second video to compare with." : "", () => pick(video));
  if (first && first.id !== video.id) compare(first, video);
}

function actionsOf(video, inViewer = false) {
  const leaving = (action) => () => (closeViewer(), action(video));
  const again = modelOf(video) && button(inViewer ? "Reuse settings" : "Reuse", leaving(reuse));
  const bin = button(isFinished(video) ? "Delete" : "Cancel", () => discard(video), { class: "danger" });
  if (video.status !== "completed") return [isFinished(video) && again, bin];
  const words = video.prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["video"];
  const file = `${words.slice(0, 8).join("-").slice(0, 60)}-${video.settings.seed}.mp4`;
  const download = h("a", { class: "button", href: contentOf(video, "video"), download: file }, "Download");
  const longer = canExtend(video) && button("Extend", leaving(extend));
  return [download, again, inViewer && longer, button("Compare", leaving(pick)), bin];
}

function open(video) {
  if (picked) return pick(video);
  view(video, actionsOf(video, true).filter(Boolean), (places) => {
    const finished = [...list.children].map(({ id }) => cards.get(id).video).filter(({ status }) => status === "completed");
    const next = finished[finished.findIndex(({ id }) => id === video.id) + places];
    if (next) open(next);
  });
}

function screenOf(video, preview) {
  if (video.status === "failed") return h("div", { class: "screen failed" }, h("strong", {}, "Failed"), h("p", {}, video.error.message));
  if (video.status !== "completed") {
    const status = h("p", { class: "status" }, h("span"), h("span"));
    return h("div", { class: "screen working" }, preview, status, h("progress", { max: 100, "aria-label": "Progress" }));
  }
  const picture = h("img", { src: contentOf(video, "thumbnail"), alt: "", loading: "lazy" });
  const badge = h("span", { class: "badge" }, video.variants.includes("sound") && "♪ ", `${+Number(video.seconds).toFixed(1)} s`);
  const screen = button([picture, badge], () => open(video), { class: "screen", "aria-label": `Play: ${video.prompt.slice(0, 200)}` });
  screen.addEventListener("pointerenter", ({ pointerType }) => {
    if (pointerType !== "mouse" || STILL.matches) return;
    picture.after(Object.assign(h("video", { src: contentOf(video), loop: true, autoplay: true }), { muted: true }));
  });
  screen.addEventListener("pointerleave", () => $("video", screen)?.remove());
  return screen;
}

function draw(card) {
  const { video, element } = card;
  const focused = element.contains(document.activeElement);
  const facts = [`Seed ${video.settings.seed}`, video.size.replace("x", " × "), video.model].join(" · ");
  element.replaceChildren(
    screenOf(video, card.preview),
    h("p", { class: "prompt", dir: "auto", title: video.prompt.slice(0, 1000) }, video.prompt),
    h("p", { class: "facts" }, facts),
    h("div", { class: "actions" }, actionsOf(video)),
  );
  if (focused) $("button", element).focus();
}

export function put(video) {
  let card = cards.get(video.id);
  if (deleted.has(video.id) || (!card && oldest && video.id < oldest)) return;
  if (!card) {
    card = { element: h("li", { id: video.id, class: "card" }), preview: h("img", { class: "preview", alt: "Preview", hidden: true }) };
    cards.set(video.id, card);
    list.insertBefore(card.element, [...list.children].find(({ id }) => id < video.id) ?? null);
  }
  const before = card.video;
  if (before && isFinished(before)) return; // An answer may come after a later event.
  card.video = video;
  card.element.dataset.status = video.status;
  if (!before || isFinished(video)) draw(card);
  if (!isFinished(video)) {
    const [stage, left] = card.element.querySelectorAll(".status span");
    stage.textContent = video.status === "queued" ? "Waiting" : (STAGES[video.stage ?? "start"] ?? video.stage);
    left.textContent = timeLeft(video.seconds_left);
    $("progress", card.element).value = video.progress;
  }
  $("#empty").hidden = true;
}

export function showPreview({ id, image_url }) {
  const preview = cards.get(id)?.preview;
  if (preview) Object.assign(preview, { src: image_url, hidden: false });
}

export function remove(id) {
  const element = cards.get(id)?.element;
  if (element?.contains(document.activeElement)) {
    const neighbour = element.nextElementSibling ?? element.previousElementSibling;
    (neighbour ? $("button", neighbour) : $("#prompt")).focus();
  }
  if (picked?.id === id) pick(picked);
  element?.remove();
  cards.delete(id);
  deleted.add(id);
  $("#empty").hidden = cards.size > 0 || Boolean(oldest);
}

async function loadPage(after) {
  const page = await api(`v1/videos?limit=${PAGE}${after ? `&after=${after}` : ""}`);
  oldest = page.has_more ? page.last_id : null;
  page.data.forEach(put);
  $("#older").hidden = !oldest;
  $("#empty").hidden = cards.size > 0;
  return page.data.map(({ id }) => id);
}

// At the start, and after a time without events.
export async function refresh() {
  const known = [...cards.keys()];
  const found = new Set(await loadPage(null));
  for (const id of known.filter((other) => !found.has(other))) {
    cards.get(id)?.element.remove();
    cards.delete(id);
  }
  $("#empty").hidden = cards.size > 0;
}

const older = () => oldest && loadPage(oldest).catch((error) => toast(error.message));
$("#older").addEventListener("click", older);
new IntersectionObserver(([entry]) => entry.isIntersecting && older(), { rootMargin: "400px" }).observe($("#older"));
addEventListener("keydown", ({ key }) => key === "Escape" && picked && pick(picked));
