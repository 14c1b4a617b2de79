// One image at a time: the suggestions, or the audit's random images.

import { $, figure, get, percent, showNearest } from "./shared.js";

const LENGTH = 6;
// The image in view, and the one after it, never change under a finger.
const FIXED = 2;
const NOTES = {
  next: "These teach the model most. Type a name to make a class.",
  audit: "Random images, with the guess hidden. They test the model, which does not learn from them. A skip counts as an error.",
};

export class Queue {
  cards = [];
  #asked = 0;

  constructor(view) {
    this.view = view;
    this.audit = view === "audit";
    this.section = "single";
    this.empty = "Nothing is left but near copies of what you have labelled. See Classes, or Finish.";
  }

  get chosen() {
    return this.cards.slice(0, 1);
  }

  async load() {
    const asked = ++this.#asked;
    const rows = this.audit ? [] : this.cards.slice(0, FIXED).map((card) => card.row);
    const [kept, fresh] = await Promise.all([
      get("images/these", { rows, count: FIXED }),
      get(`images/${this.view}`, { rows, count: LENGTH - rows.length }),
    ]);
    if (asked !== this.#asked) return;
    this.cards = [...kept.cards.filter((card) => card.label === undefined), ...fresh.cards];
  }

  // New guesses for the same images.
  async refresh() {
    if (!this.cards.length) return this.load();
    const { cards } = await get("images/these", { rows: this.cards.map((card) => card.row), count: LENGTH });
    this.cards = this.cards.map((old) => cards.find((card) => card.row === old.row) ?? old);
  }

  marked() {
    this.cards.shift();
    return this.load();
  }

  undone(rows) {
    if (rows.length === 1) this.cards.unshift({ row: rows[0], name: "" });
    return this.load();
  }

  draw() {
    const [card, ...rest] = this.cards;
    if (!card) return;
    const guess = !this.audit && card.guess;
    $("single-note").textContent = NOTES[this.view];
    $("picture").src = `picture/large/${card.row}`;
    $("file").textContent = card.name;
    $("guess").textContent = guess ? `${guess}? ${percent(card.confidence)}` : "";
    $("agree").hidden = !guess;
    $("queue").replaceChildren(...rest.map((x) => figure(x, false)));
    if (rest.length) new Image().src = `picture/large/${rest[0].row}`;
    $("nearest").parentElement.hidden = this.audit;
    if (!this.audit) showNearest($("nearest"), card).catch(() => $("nearest").replaceChildren());
  }
}
