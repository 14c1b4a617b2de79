// Talking to the server, and making elements. Text only ever goes in as text.

export const $ = (id) => document.getElementById(id);
export const number = (x) => Math.round(x).toLocaleString("en");
export const percent = (x) => `${Math.floor(100 * x)}%`;
export const counted = (n, noun) => `${number(n)} ${noun}${Math.round(n) === 1 ? "" : "s"}`;

// Undo takes back only this tab's actions, also after a reload.
const tab = (sessionStorage.tab ??= crypto.randomUUID());

async function ask(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new Error("sbmtl label has stopped. What you labelled before is saved; start it again to go on.");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

export function get(address, { rows = [], ...rest } = {}) {
  const query = new URLSearchParams([...Object.entries(rest), ...rows.map((row) => ["row", row])]);
  return ask(`${address}?${query}`);
}

export function post(address, body) {
  const headers = { "Content-Type": "application/json" };
  return ask(address, { method: "POST", headers, body: JSON.stringify({ tab, ...body }) });
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function figure(card, caption = true) {
  const image = element("img", { src: `picture/small/${card.row}`, alt: card.name, loading: "lazy", draggable: false });
  const made = element("figure", { title: card.name }, image);
  if (!caption) return made;
  const mine = card.label !== undefined;
  const doubt = mine ? card.looksLike && `looks like ${card.looksLike}` : card.unfamiliar && "unfamiliar";
  const name = element("b", {}, mine ? card.label || "skipped" : card.guess);
  const detail = element("small", {}, mine ? card.label && "✓" : card.guess && percent(card.confidence));
  made.append(element("figcaption", {}, name, detail));
  if (doubt) made.append(element("mark", {}, doubt));
  return made;
}

export async function showNearest(strip, card) {
  strip.dataset.row = card.row;
  const { cards } = await get("images/nearest", { rows: [card.row], count: 5 });
  if (Number(strip.dataset.row) === card.row) strip.replaceChildren(...cards.map((x) => figure(x)));
}
