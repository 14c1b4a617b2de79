// What each key and button does.

import { Grid } from "./grid.js";
import { Queue } from "./queue.js";
import { $, counted, element, get, number, post, showNearest } from "./shared.js";
import { drawStatus } from "./status.js";

const POLL_MILLISECONDS = 1000;
const CLASS_KEYS = [..."1234567890"];
const FINISH = { section: "finish", chosen: [], cards: [], load() {}, refresh() {}, undone() {}, draw() {} };
const suggestions = new Queue("next");

let state = { classes: [] };
let view = suggestions;
let tab = "label";
let wanted = { tab };
let statesAsked = 0;
let stateShown = 0;
let reviewed = null;
let showsMine = false;
let saving = false;
let failure = "";
let outage = "";
let drawnClasses = "";

const precision = () => ($("precision").validity.valid && $("precision").valueAsNumber / 100) || 0.95;
const say = (text) => ($("said").textContent = text);

function draw() {
  const isEmpty = view !== FINISH && !view.cards.length;
  for (const id of ["single", "many", "finish"]) $(id).hidden = id !== view.section || (isEmpty && id === "single");
  $("empty").hidden = !isEmpty;
  $("empty").textContent = state.mapped ? view.empty : state.files && state.unreadable === state.files ? "No image here can be read." : "Reading the first images…";
  $("class-bar").hidden = tab !== "classes";
  $("which").replaceChildren(showsMine ? "See its guesses " : "See your labels ", element("kbd", {}, "V"));
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.dataset.do === tab;
  view.draw();
  drawAlert();
}

function drawAlert() {
  $("alert").textContent = [...new Set([outage, failure, ...(state.problems ?? [])])].filter(Boolean).join(" ");
  $("alert").hidden = !$("alert").textContent;
}

function drawClasses() {
  const typed = $("name").value.trim().toLowerCase();
  const key = JSON.stringify([state.classes.map((x) => x.name), state.skipped > 0]);
  if (key !== drawnClasses) {
    const button = ({ name }, i) =>
      element("button", { title: name, onclick: () => attempt(() => give(name)) }, element("kbd", {}, CLASS_KEYS[i]), element("b", {}, name), element("small"));
    const options = state.classes.map(({ name }) => new Option(name, name));
    $("classes").replaceChildren(...state.classes.map(button));
    $("class-choice").replaceChildren(...options, ...(state.skipped ? [new Option("(skipped)", "")] : []));
    drawnClasses = key;
  }
  state.classes.forEach(({ name, labelled, guessed }, i) => {
    const button = $("classes").children[i];
    button.hidden = !name.toLowerCase().includes(typed);
    button.lastChild.textContent = guessed ? `${number(labelled)} + ${number(guessed)}` : number(labelled);
    button.lastChild.title = "labelled + guessed";
  });
  if (document.activeElement !== $("class-choice")) $("class-choice").value = reviewed;
}

async function update() {
  const asked = ++statesAsked;
  const found = await get("state", { precision: precision() });
  if (asked < stateShown) return;
  const before = JSON.stringify([state.history, state.mapped, state.learning]);
  [state, stateShown] = [found, asked];
  drawStatus(state);
  drawClasses();
  if (before !== JSON.stringify([state.history, state.mapped, state.learning])) {
    await view.refresh();
    draw();
  }
}

async function poll() {
  outage = await update().then(() => "", (error) => error.message);
  drawAlert();
  setTimeout(poll, POLL_MILLISECONDS);
}

async function attempt(action) {
  failure = "";
  try {
    await action();
  } catch (error) {
    failure = error.message;
  }
  draw();
}

// A slow answer takes away neither a view that was asked for later, nor a name being typed.
async function open(name, opened) {
  const asked = (wanted = { tab: name });
  await opened.load();
  if (asked !== wanted) return;
  [tab, view] = [name, opened];
  draw();
  document.querySelector("main").scrollTop = 0;
  if (document.activeElement === $("name")) return;
  if (view.section === "many") $("grid").focus({ preventScroll: true });
  else if (view === FINISH) $("strict").focus();
  else document.activeElement.blur();
}

// The view moves on only once the labels are on disk, and takes no key until then.
async function mark(labelOf, verb) {
  const [marking, cards] = [view, view.chosen.filter((card) => labelOf(card) !== undefined)];
  if (saving || !cards.length) return;
  saving = true;
  const labels = Object.fromEntries(cards.map((card) => [card.row, labelOf(card)]));
  await post("mark", { labels, audit: marking.audit }).finally(() => (saving = false));
  say(`Saved: ${counted(cards.length, "image")} ${verb}.`);
  const loaded = marking.marked(cards);
  draw();
  await Promise.all([loaded, update()]);
}

const give = (name) => mark(() => name, `labelled ${name}`);

function openClass(name = reviewed) {
  const names = [...$("class-choice").options].map((option) => option.value);
  reviewed = $("class-choice").value = names.includes(name) ? name : (names[0] ?? null);
  const mine = showsMine || reviewed === "";
  const note = mine ? "Yours, the newest first." : "Guesses, the least sure first.";
  const query = { label: reviewed ?? "" };
  return open("classes", new Grid(mine ? "labelled" : "guessed", query, note, "There is none."));
}

function stepClass(step) {
  const names = [...$("class-choice").options].map((option) => option.value);
  return openClass(names.at((names.indexOf(reviewed) + step) % names.length));
}

function zoom() {
  const card = view.focused ?? view.chosen[0];
  if (!card) return;
  $("whole").src = `picture/whole/${card.row}`;
  $("zoom-name").textContent = card.name;
  magnify(0);
  $("zoom").showModal();
  $("zoom-nearest").replaceChildren();
  if (!view.audit) return showNearest($("zoom-nearest"), card);
}

function magnify(factor) {
  const stage = $("zoom-stage");
  const old = Number(stage.style.getPropertyValue("--size")) || 1;
  const size = Math.min(Math.max(old * factor, 1), 16);
  const centred = (start, length) => ((start + length / 2) * size) / old - length / 2;
  const place = [centred(stage.scrollLeft, stage.clientWidth), centred(stage.scrollTop, stage.clientHeight)];
  stage.style.setProperty("--size", size);
  stage.scrollTo(...place);
}

const ACTIONS = {
  label: () => open("label", suggestions),
  classes: () => openClass(),
  odd: () => open("odd", new Grid("odd", {}, "Doubtful labels, then the least familiar.", "Label two classes first.")),
  audit: () => open("audit", new Queue("audit")),
  finish: () => open("finish", FINISH),
  like() {
    const card = view.focused ?? view.chosen[0];
    if (card) return open("like", new Grid("like", { rows: [card.row] }, `The most like ${card.name} first.`, "None is left."));
  },
  confirm: () => view.audit || mark((card) => card.label || card.guess, "confirmed"),
  skip: () => mark(() => "", "skipped"),
  clear: () => mark((card) => (card.label === undefined ? undefined : null), "unlabelled"),
  async undo() {
    const { rows } = await post("undo");
    say(`Undone: ${counted(rows.length, "image")}.`);
    await update();
    await (wanted.tab === "classes" ? openClass() : view.undone(rows));
  },
  zoom,
  name: () => $("name").focus(),
  help: () => $("help").showModal(),
  all: () => view.all?.(),
  toggle: () => view.toggle?.(),
  none: () => view.selected?.clear(),
  more: () => view.more(),
  previous: () => stepClass(-1),
  following: () => stepClass(1),
  which() {
    showsMine = !showsMine;
    return openClass();
  },
  rename() {
    if (tab !== "classes" || !reviewed) return;
    $("new-name").value = reviewed;
    $("rename").showModal();
    $("new-name").select();
  },
};
const KEYS = {
  l: "label", c: "classes", o: "odd", t: "audit", f: "finish", m: "like", enter: "confirm", s: "skip",
  x: "clear", u: "undo", z: "zoom", n: "name", "?": "help", a: "all", " ": "toggle", escape: "none",
  "[": "previous", "]": "following", v: "which", r: "rename",
};

function actionFor(event) {
  const key = event.key.toLowerCase();
  if (document.querySelector("dialog[open]")) {
    const inZoom = { "+": () => magnify(2), "=": () => magnify(2), "-": () => magnify(0.5), z: () => $("zoom").close() };
    return $("zoom").open && !event.ctrlKey && !event.metaKey && inZoom[key];
  }
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (key === "escape") return leaveField;
    return key === "arrowdown" && event.target === $("name") && complete;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (!event.getModifierState("AltGraph")) return key === "z" && !event.shiftKey && ACTIONS.undo;
  }
  if (key.startsWith("arrow")) return view.step && (() => view.step(event.key, event.shiftKey));
  // A key that is held down would label images that nobody has seen.
  if (event.repeat) return () => {};
  if (["enter", " "].includes(key) && event.target.matches("button, summary, input")) return null;
  const known = state.classes[CLASS_KEYS.indexOf(key)];
  return known ? () => give(known.name) : ACTIONS[KEYS[key]];
}

function complete() {
  $("name").value = $("classes").querySelector("button:not([hidden])")?.title ?? $("name").value;
  drawClasses();
}

function leaveField() {
  $("name").value = "";
  document.activeElement.blur();
  drawClasses();
}

async function finish(button) {
  button.disabled = true;
  const body = { precision: $("strict").checked ? precision() : null };
  const { path } = await post(`finish/${button.dataset.finish}`, body).finally(() => (button.disabled = false));
  $("written").append(element("li", {}, "Wrote ", element("code", {}, path)));
  button.focus();
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    attempt(action);
  };
}

document.onkeydown = (event) => {
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  attempt(action);
};
document.onclick = (event) => {
  const target = event.target.closest("button, [data-do], dialog");
  // After a click, Enter should confirm a guess, and not press that button again.
  if (event.detail && target?.matches("button")) target.blur();
  if (target?.dataset.do) attempt(ACTIONS[target.dataset.do]);
  else if (target?.dataset.finish) attempt(() => finish(target));
  else if (target && (target.id === "zoom" || target === event.target)) target.close?.();
};
$("grid").onclick = (event) => {
  const place = [...$("grid").children].indexOf(event.target.closest("[role=option]"));
  if (place < 0) return;
  view.moveTo(place, event.shiftKey);
  if (!event.shiftKey) view.toggle();
  draw();
};
$("grid").ondblclick = () => attempt(zoom);
$("name").oninput = drawClasses;
$("class-choice").onchange = () => attempt(() => openClass($("class-choice").value));
$("precision").onchange = () => attempt(update);
onSubmit("name-form", () => {
  const name = $("name").value.trim();
  leaveField();
  if (name) return give(name);
});
onSubmit("rename-form", async () => {
  $("rename").close();
  const { name } = await post("rename", { old: reviewed, new: $("new-name").value });
  reviewed = name;
  await update();
  if (wanted.tab === "classes") await openClass();
});

draw();
poll();
