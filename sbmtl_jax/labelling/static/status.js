// The column that says how the work stands.

import { $, counted, element, number, percent } from "./shared.js";

export function drawStatus(state) {
  document.title = `${state.folder} · sbmtl label`;
  $("folder").textContent = state.folder;
  $("out").textContent = state.out;
  $("reading").hidden = state.read === state.files;
  Object.assign($("read"), { max: state.files, value: state.read });
  $("read-text").textContent = `${number(state.read)} of ${number(state.files)}. You can label meanwhile.`;
  $("learning").classList.toggle("on", Boolean(state.learning));
  drawExpected(state);
  drawAudit(state);
  $("unreadable").hidden = !state.unreadable;
  $("unreadable").firstChild.textContent = counted(state.unreadable, "unreadable file");
  $("unreadable").lastChild.replaceChildren(...state.reasons.map((x) => element("li", {}, x.join(": "))));
}

function drawExpected({ expected, history, labelled = 0, skipped = 0, left = 0 }) {
  $("expected").textContent = expected == null ? "–" : `about ${number(expected)}`;
  const counts = `${number(labelled)} labelled, ${skipped ? `${number(skipped)} skipped, ` : ""}${number(left)} left.`;
  const caveat = expected == null ? "Guessing starts at two classes." : "It counts only the classes that you have named.";
  $("counts").textContent = `${counts} ${caveat}`;
  const [first, last] = [history[0]?.[0], history.at(-1)?.[0]];
  const highest = Math.max(...history.map(([, share]) => share), 0.01);
  const points = history.map(([x, share]) => [2 + (196 * (x - first)) / (last - first || 1), 54 - (52 * share) / highest]);
  $("history").setAttribute("points", points.join(" "));
}

function drawAudit({ audit, left }) {
  $("interval").textContent = audit ? `${audit.errors.map(number).join(" to ")} errors` : "–";
  $("audit-text").textContent = audit
    ? `Among the ${number(left)} left, with 95% confidence. ${number(audit.wrong)} of ${number(audit.count)} checked were wrong.`
    : "When the errors stop falling, check some random images to learn the true figure.";
  $("accept-text").textContent =
    audit?.threshold == null
      ? "No guess is vouched for yet. At 95% that takes 63 or more right ones."
      : `${number(audit.accepted)} guesses pass: ${audit.threshold ? `those over ${percent(audit.threshold)} sure` : "all"}.`;
}
