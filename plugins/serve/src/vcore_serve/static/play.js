// Plays a game over a WebSocket. Frames are shown at the game's own rate, and each is acknowledged.

import { $, api, h, parse, root } from "./api.js";

const PIXELS_A_TURN = 12; // How far the mouse moves for one frame of a usual turn.
const screen = $("#screen");
const canvas = $("canvas");
let game = null;

function say(text, kind = "") {
  $("#state").textContent = text;
  $("#state").className = kind;
}

function hint(text) {
  $("#hint").hidden = !text;
  $("#hint").textContent = text;
}

class Game {
  held = [];
  frames = [];
  times = [];
  received = 0;
  shown = 0;
  due = 0;

  constructor(model, image, seed) {
    Object.assign(this, { model, image });
    this.socket = new WebSocket(new URL("v1/play", root).href.replace(/^http/, "ws"));
    this.socket.binaryType = "arraybuffer";
    this.socket.onopen = () => {
      this.socket.send(JSON.stringify({ model, seed: seed || null, has_image: Boolean(image) }));
      if (image) this.socket.send(image);
    };
    this.socket.onmessage = ({ data }) => this.receive(String.fromCharCode(new Uint8Array(data)[0]), data.slice(1));
    this.socket.onclose = () => this.end();
    $("#error").textContent = "";
    $("#save").hidden = $("#actions").hidden = true;
    $("#stop").hidden = false;
    hint("Waiting for the model");
  }

  get live() {
    return this.socket.readyState <= WebSocket.OPEN;
  }

  send(move) {
    if (this.about && this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(move));
  }

  receive(kind, data) {
    if (kind === "F") {
      this.frames.push({ picture: createImageBitmap(new Blob([data])), at: this.at });
      this.at = null;
      this.received++;
      return this.show();
    }
    if (kind === "A") return (this.actions = new Blob([data]));
    const note = parse(new TextDecoder().decode(data));
    this.at = note.at;
    if (note.game) this.begin(note.game);
    if (note.error) $("#error").textContent = note.error;
    if (note.end) this.ending = note.end;
  }

  begin(about) {
    this.about = about;
    Object.assign(canvas, { width: about.width, height: about.height });
    const item = ([name, [key]]) => h("li", { "data-key": name }, h("kbd", {}, key), name);
    $("#keys").replaceChildren(...Object.entries(about.keys).map(item));
    say(`Playing, with seed ${about.seed}`, "good");
    focused();
  }

  async show() {
    if (this.showing) return;
    this.showing = true;
    while (this.frames.length && game === this) {
      const { picture, at } = this.frames.shift();
      const bitmap = await picture;
      // A frame that came late restarts the clock. Playing a little fast wins that time back.
      this.due = Math.max(this.due + 980 / this.about.fps, performance.now());
      await new Promise((resolve) => setTimeout(resolve, this.due - performance.now()));
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
      bitmap.close();
      const now = performance.now();
      this.times = [...this.times.filter((time) => time > now - 2000), now];
      if (this.times.length > 1) $("#rate").value = ((1000 * (this.times.length - 1)) / (now - this.times[0])).toFixed(1);
      if (at) $("#delay").value = Math.round(now - at);
      this.send({ shown: ++this.shown });
    }
    this.showing = false;
  }

  hold(held) {
    if (String(held) === String(this.held)) return;
    this.held = held;
    for (const item of $("#keys").children) item.classList.toggle("held", held.includes(item.dataset.key));
    this.send({ keys: held, at: performance.now() });
  }

  end() {
    this.hold([]);
    if (document.pointerLockElement) document.exitPointerLock();
    hint("Click to play again");
    const over = this.ending === "stopped" ? "The game is over" : `The game ended: ${this.ending ?? "the connection closed"}`;
    say(this.about ? `${over}. Its seed was ${this.about.seed}` : over);
    $("#stop").hidden = true;
    $("#save").hidden = $("#actions").hidden = !this.actions;
    URL.revokeObjectURL($("#actions").href);
    if (this.actions) $("#actions").href = URL.createObjectURL(this.actions);
  }

  // An ordinary job makes the same frames again, and keeps its inputs.
  async save() {
    const body = new FormData();
    for (const [name, value] of Object.entries({ model: this.model, prompt: "", seed: this.about.seed, noise: "block" })) {
      body.append(name, value);
    }
    body.append("num_frames", this.received); // Or a length that the server has as its default would cut the game.
    body.append("actions", this.actions, "game.npy");
    if (this.image) body.append("image", this.image);
    await api("v1/videos", { method: "POST", body });
    $("#save").hidden = true;
    say("Saved. The video will appear in the studio", "good");
  }
}

function focused() {
  if (!game?.live || !game.about) return;
  const has = document.activeElement === screen && document.hasFocus();
  hint(has ? "" : "Click to take the keyboard and mouse");
  if (!has) game.hold([]);
}

// By a key's place, so that W, A, S and D lie together on any keyboard.
function onKey(event) {
  if (event.key === "Escape") return screen.blur();
  if (!game?.live || !game.about || (event.type === "keydown" && (event.ctrlKey || event.metaKey || event.altKey))) return;
  const key = event.code.replace(/^(Key|Digit)/, "").toLowerCase();
  const name = Object.keys(game.about.keys).find((name) => game.about.keys[name].includes(key));
  if (!name) return;
  event.preventDefault();
  if (!event.repeat) game.hold([...game.held.filter((other) => other !== name), ...(event.type === "keydown" ? [name] : [])]);
}

screen.onkeydown = screen.onkeyup = onKey;
screen.onfocus = screen.onblur = focused;
screen.onclick = () => {
  screen.focus();
  if (!game?.live) game = new Game($("#model").value, $("#image").files[0], $("#seed").value.trim());
  screen.requestPointerLock()?.catch(() => {});
};
screen.onmousemove = ({ movementX, movementY }) => {
  if (document.pointerLockElement && game?.about?.mouse) {
    game.send({ mouse: [-movementY / PIXELS_A_TURN, movementX / PIXELS_A_TURN], at: performance.now() });
  }
};
document.addEventListener("pointerlockchange", () => document.pointerLockElement || screen.blur());
$("#stop").onclick = () => (game.about ? game.send({ stop: true }) : game.socket.close());
$("#save").onclick = () => game.save().catch((error) => ($("#error").textContent = error.message));

try {
  const models = (await api("v1/models")).data.filter((model) => model.playable);
  $("#model").append(...models.map(({ id }) => h("option", {}, id)));
  screen.disabled = !models.length;
  say(models.length ? "Ready" : "This server has no game. Start it with: vcore serve -m game", models.length ? "good" : "bad");
} catch (error) {
  say(error.message, "bad");
}
