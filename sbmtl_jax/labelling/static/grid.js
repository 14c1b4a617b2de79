// Many images at once. Their order holds until the view is opened again.

import { $, counted, element, figure, get, number } from "./shared.js";

const PAGE = 96;

export class Grid {
  cards = [];
  total = 0;
  count = PAGE;
  at = 0;
  selected = new Set();
  #drawn = null;

  constructor(view, query, note, empty) {
    Object.assign(this, { view, query, note, empty, section: "many", audit: false });
  }

  get chosen() {
    return this.selected.size ? this.cards.filter((card) => this.selected.has(card)) : this.cards.slice(this.at, this.at + 1);
  }

  get focused() {
    return this.cards[this.at];
  }

  async load() {
    const rows = new Set([...this.selected].map((card) => card.row));
    Object.assign(this, await get(`images/${this.view}`, { ...this.query, count: this.count }));
    this.selected = new Set(this.cards.filter((card) => rows.has(card.row)));
    this.at = Math.max(0, Math.min(this.at, this.cards.length - 1));
  }

  async refresh() {
    if (!this.cards.length) await this.load();
  }

  marked(cards) {
    this.at = Math.max(0, Math.min(this.cards.indexOf(cards[0]), this.cards.length - cards.length - 1));
    this.cards = this.cards.filter((card) => !cards.includes(card));
    this.total -= cards.length;
    this.selected.clear();
    return this.refresh();
  }

  undone() {
    return this.load();
  }

  more() {
    this.count += PAGE;
    return this.load();
  }

  all() {
    this.selected = new Set(this.selected.size === this.cards.length ? [] : this.cards);
  }

  toggle() {
    if (this.focused && !this.selected.delete(this.focused)) this.selected.add(this.focused);
  }

  moveTo(place, selecting) {
    const to = Math.max(0, Math.min(place, this.cards.length - 1));
    const run = this.cards.slice(Math.min(this.at, to), Math.max(this.at, to) + 1);
    if (selecting) run.forEach((card) => this.selected.add(card));
    this.at = to;
    $("grid").children[to]?.scrollIntoView({ block: "nearest" });
  }

  step(key, selecting) {
    const columns = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
    this.moveTo(this.at + steps[key], selecting);
  }

  draw() {
    if (this.#drawn !== this.cards) {
      const option = (card, i) => element("div", { id: `card${i}`, role: "option" }, figure(card));
      $("grid").replaceChildren(...this.cards.map(option));
      this.#drawn = this.cards;
    }
    this.cards.forEach((card, i) => {
      $(`card${i}`).ariaSelected = this.selected.has(card);
      $(`card${i}`).classList.toggle("focused", i === this.at);
    });
    $("grid").setAttribute("aria-activedescendant", `card${this.at}`);
    $("many-note").textContent = `${this.note} ${counted(this.total, "image")}.`;
    $("confirm").replaceChildren(`Confirm ${number(this.chosen.length)} `, element("kbd", {}, "Enter"));
    $("more").hidden = this.cards.length >= this.total;
  }
}
