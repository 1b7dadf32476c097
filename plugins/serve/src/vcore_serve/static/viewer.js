// One video with its settings, or two side by side.

import { $, button, contentOf, h } from "./api.js";
import { asText, labelOf } from "./fields.js";

const dialog = $("#viewer");
let step = null;

export const closeViewer = () => dialog.close();

function factsOf(video) {
  const { prompt, width, height, seconds, num_frames, ...settings } = video.settings;
  return { model: video.model, size: video.size.replace("x", " × "), length: `${video.seconds} s`, ...settings, ...video.inputs };
}

// Beside another video, what differs is marked.
function figure(video, other = video) {
  const [facts, others] = [factsOf(video), factsOf(other)];
  const player = h("video", { src: contentOf(video), controls: true, loop: true, playsinline: true });
  const rows = [...new Set([...Object.keys(facts), ...Object.keys(others)])].map((name) => {
    const differs = asText(facts[name]) !== asText(others[name]);
    const value = name in facts ? asText(facts[name]) : "Default";
    return h("div", { class: differs && "differs" }, h("dt", {}, labelOf(name)), h("dd", {}, value));
  });
  return h("figure", {}, player, h("figcaption", {}, h("p", { dir: "auto" }, video.prompt), h("dl", {}, rows)));
}

function show(figures, actions) {
  const close = button("Close", closeViewer, { class: "last" });
  dialog.classList.toggle("pair", figures.length > 1);
  dialog.replaceChildren(h("div", { class: "figures" }, figures), h("div", { class: "actions" }, actions, close));
  if (!dialog.open) dialog.showModal();
  close.focus({ preventScroll: true });
  const players = [...dialog.querySelectorAll("video")];
  players[0].play().catch(() => {}); // The browser may want a click first, and the controls offer that.
  return players;
}

// `neighbour` opens the video that many places on.
export function view(video, actions, neighbour) {
  step = neighbour;
  const arrow = (sign, places, label) => button(sign, () => step(places), { class: "arrow", "aria-label": label });
  show([figure(video)], [...actions, arrow("←", -1, "Newer"), arrow("→", 1, "Older")]);
}

export function compare(first, second) {
  step = null;
  const players = show([figure(first, second), figure(second, first)], []);
  players[1].muted = true;
  // The longer one sets the pace, and the other waits at its end.
  const [leader, follower] = Number(first.seconds) >= Number(second.seconds) ? players : players.toReversed();
  follower.loop = follower.controls = false;
  const keepUp = () => {
    const over = leader.currentTime >= follower.duration;
    if (!over && Math.abs(follower.currentTime - leader.currentTime) > (leader.paused ? 0 : 0.1)) follower.currentTime = leader.currentTime;
    if (leader.paused || over) follower.pause();
    else follower.play().catch(() => {});
  };
  for (const type of ["play", "pause", "seeked", "timeupdate"]) leader.addEventListener(type, keepUp);
  leader.play().catch(() => {});
  if (first.variants.includes("sound") || second.variants.includes("sound")) {
    $(".actions", dialog).prepend(button("Hear the other", () => players.forEach((player) => (player.muted = !player.muted))));
  }
}

dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());
dialog.addEventListener("click", ({ target }) => target === dialog && closeViewer());
dialog.addEventListener("keydown", ({ key, target }) => {
  const places = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (places && target.tagName !== "VIDEO") step?.(places);
});
