// Colour a text's tokens by what retrieval did for them, and explain the chosen one.

import { $, ask, element, onSubmit, retrieval, runner } from "./shared.js";

const DEEPEST = Math.log(50);
const PASSAGES = 3;
const TYPING_PAUSE = 600;
const [scoring, explaining] = [runner($("read")), runner($("why"))];
let shown, typing;

const gain = (token) => token.knn_log_prob - token.base_log_prob;
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "…";
const rounded = (number) => Number(number.toPrecision(3)).toLocaleString("en");
const percent = (p) => (p > 0 && p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(1)}%`);
const options = () => [...$("tokens").querySelectorAll("[role=option]")];

function effect(token) {
  const times = Math.exp(Math.abs(gain(token)));
  if (times < 1.05) return "about as likely";
  const size = times > 1e6 ? "over a million" : rounded(times);
  return `${size} times ${gain(token) > 0 ? "likelier" : "less likely"}`;
}

export function rescore() {
  clearTimeout(typing);
  const source = $("source-label").hidden ? null : $("source").value;
  const [request, text] = [{ ...retrieval(), source }, $("text").value];
  scoring(async (signal) => {
    const ready = text && request.model && source !== "";
    show(request, ready ? await ask("v1/score", { ...request, text }, signal) : { tokens: [] });
  });
}

function show(request, { tokens, base_perplexity: base, knn_perplexity: knn }) {
  shown = { request, tokens };
  $("tokens").replaceChildren();
  tokens.forEach((token, place) => $("tokens").append(tokenElement(token, place), element("wbr")));
  $("tokens").hidden = $("legend").hidden = !tokens.length;
  const figure = (value) => element("b", {}, value === null ? "∞" : rounded(value));
  const summary = base ? ["Perplexity ", figure(base), " alone, ", figure(knn), " with the store"] : [];
  $("perplexity").replaceChildren(...summary);
  const gainOf = (option) => gain(tokens[option.dataset.place]);
  const [best] = options().sort((a, b) => gainOf(b) - gainOf(a));
  if (best) return choose(best);
  explaining(async () => {});
  $("evidence").hidden = true;
  $("verdict").textContent = hint;
}

function tokenElement(token, place) {
  if (token.base_log_prob === null) return element("span", {}, token.token);
  const span = element("span", { role: "option", tabIndex: -1, ariaSelected: "false" });
  span.append(token.token.replaceAll("\n", "↵\n"));
  span.className = gain(token) >= 0 ? "helped" : gain(token) > -Math.LN2 ? "hurt" : "hurt much";
  span.title = effect(token);
  span.dataset.place = place;
  span.style.setProperty("--depth", `${100 * Math.min(Math.abs(gain(token)) / DEEPEST, 1)}%`);
  return span;
}

function choose(option) {
  const old = $("tokens").querySelector("[aria-selected=true]");
  if (old) Object.assign(old, { ariaSelected: "false", tabIndex: -1 });
  Object.assign(option, { ariaSelected: "true", tabIndex: 0 });
  const place = Number(option.dataset.place);
  const [token, text] = [shown.tokens[place], shown.tokens.slice(0, place).map((one) => one.token_id)];
  const request = { ...shown.request, text, next_token: token.token_id, order: "share", limit: 128 };
  explaining(async (signal) => explain(token, await ask("v1/neighbors", request, signal)));
}

function explain(token, { weight, candidates, neighbors }) {
  const isActual = (other) => other.token_id === token.token_id;
  $("verdict").replaceChildren(
    element("code", {}, visible(token.token)),
    " is ",
    element("b", {}, effect(token)),
    ` with the store. The neighbours have ${percent(weight)} of the say here.`,
  );
  $("candidates").replaceChildren(...candidates.map((one) => candidateRow(one, isActual(one))));
  $("passages").replaceChildren(
    ...passages("Passages that go on with this token", neighbors.filter(isActual), ""),
    ...passages("Passages that go on otherwise", neighbors.filter((one) => !isActual(one)), "other"),
  );
  $("evidence").hidden = false;
}

function candidateRow(candidate, isActual) {
  const cells = [candidate.base, candidate.retrieved, candidate.knn].map((p) => {
    const bar = element("div", { className: "bar" }, percent(p));
    bar.style.setProperty("--size", `${100 * p}%`);
    return element("td", {}, bar);
  });
  const name = element("th", { scope: "row" }, visible(candidate.token));
  return element("tr", { className: isActual ? "actual" : "" }, name, ...cells);
}

function passages(title, neighbors, kind) {
  const blocks = neighbors.slice(0, PASSAGES).map((one) => {
    const place = one.document ?? `Row ${one.row}, imported without its text`;
    const facts = `${place} · distance ${rounded(one.distance)} · share ${percent(one.share)}`;
    const [, space, word] = one.token.match(/^( ?)(.*)$/s);
    const token = element("mark", {}, word.trim() ? word : visible(one.token));
    const text = element("p", { dir: "auto" }, (one.before ?? "") + space, token, one.after ?? "");
    return element("div", { className: `passage ${kind}` }, text, element("p", { className: "note" }, facts));
  });
  return blocks.length ? [element("h3", {}, title), ...blocks] : [];
}

const hint = $("verdict").textContent;
onSubmit($("score-form"), rescore);
$("score-form").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(rescore, TYPING_PAUSE);
});
$("tokens").addEventListener("click", ({ target }) => target.role === "option" && choose(target));
$("tokens").addEventListener("keydown", (event) => {
  const all = options();
  const at = all.indexOf(event.target);
  const arrows = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1 };
  const next = all[{ ...arrows, Home: 0, End: all.length - 1, Enter: at, " ": at }[event.key]];
  if (!next) return;
  event.preventDefault();
  choose(next);
  next.focus();
});
