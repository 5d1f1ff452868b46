// Metrics: what the service has answered and been taught, over time, and each source's feedback.

import { call, inTurn } from "./api.js";
import { lineChart } from "./chart.js";
import { bar, empty, fill, h, heading, number, percent } from "./dom.js";

const POLL_MS = 5000;
const POINTS = 96;
const SPANS = [[1, "minute"], [5, "5 minutes"], [15, "15 minutes"]];

const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });
const sum = (minutes, of) => minutes.reduce((total, minute) => total + of(minute), 0);
const share = (part, whole) => (minutes) => sum(minutes, part) / sum(minutes, (minute) => minute[whole]);
const perAnswer = (name) => (minutes) => share((one) => one[name] * one.answers, "answers")(minutes.filter((one) => one[name] != null));

function card(title, note, points, sayY = percent, high = 1) {
  points = points.filter(([, value]) => Number.isFinite(value));
  if (!points.length) return null;
  high ??= 2 * Math.ceil(Math.max(1, ...points.map(([, value]) => value)) / 2);
  const figure = h("p.figure", sayY(points.at(-1)[1]), h("small", note));
  return h("section.card", h("h2", title), figure, lineChart(`${title} over time`, points, { low: 0, high, sayX: clock, sayY }));
}

function cards({ minutes, checks }) {
  const now = Math.max(Date.now() / 1000, minutes.at(-1)?.time ?? 0);
  const start = minutes[0]?.time ?? now;
  const [length, span] = SPANS.find(([one]) => now - start < POINTS * 60 * one) ?? SPANS.at(-1);
  const slot = (time) => Math.floor(time / 60 / length);
  const slots = Map.groupBy(minutes, (minute) => slot(minute.time));
  const shown = Array.from({ length: minutes.length && Math.min(slot(now) - slot(start) + 1, POINTS) }, (_, back) => slot(now) - back).reverse();
  const over = (measure) => shown.map((at) => [at * 60 * length, measure(slots.get(at) ?? [])]);
  const count = (name) => over((some) => sum(some, (minute) => minute[name]));
  const checked = (name) => checks.map((check) => [check.time, check[name]]);
  const hasTeacher = minutes.some((minute) => minute.teacher || minute.agreement != null);
  return [
    card("Answers", `in the latest ${span}`, count("answers"), number, null),
    card("Unknown", "of the inputs got no label", over(share((one) => one.unknown, "answers"))),
    card("Novelty", "on average, from 0 to 1", over(perAnswer("novelty")), (value) => value.toFixed(2)),
    card("Latency", "for a request, on average", over(perAnswer("seconds")).map(([time, seconds]) => [time, 1000 * seconds]), (ms) => `${number(Math.round(ms))} ms`, null),
    card("Labels", `in the latest ${span}`, count("labels"), number, null),
    card("Feedback", "of the labels agreed with the answer", over(share((one) => one.agreed, "labels"))),
    hasTeacher && card("Answered locally", "without asking the teacher", over(share((one) => one.answers - one.teacher, "answers"))),
    hasTeacher && card("Agreement with the teacher", "of all answers, by a random sample", over(perAnswer("agreement"))),
    card("Accuracy", "of the best guesses on held-out rows", checked("accuracy")),
    card("Precision", "of the answers to held-out rows", checked("precision")),
    card("Coverage", "of the held-out rows get an answer", checked("coverage")),
  ].filter(Boolean);
}

function sourcesView(sources) {
  const row = ({ source, labels, agreed, implausible }) =>
    h(
      "li",
      h("span.name", { dir: "auto" }, source),
      implausible > 0 && h("span.chip.unfamiliar", `${number(implausible)} implausible`),
      bar(agreed / labels),
      h("span.share", `${number(agreed)} of ${number(labels)} agreed`),
    );
  const worstFirst = sources.toSorted((a, b) => b.implausible / b.labels - a.implausible / a.labels);
  return h("section.card.classes.sources", h("h2", "Each source's worst run of labels in the last hour, against the model's answer"), h("ul", worstFirst.map(row)));
}

export function metricsScreen() {
  const charts = h("div.charts");
  const node = h("div", heading("Metrics", "What the service has done since it started, for up to a day."), charts);
  const run = inTurn(node);

  async function load() {
    if (!node.isConnected) return;
    const timeline = await call("timeline").finally(() => setTimeout(run, POLL_MS, load));
    const found = cards(timeline);
    const nothing = empty("Nothing to draw yet", h("p", "Answers and labels show here as they come."));
    fill(charts, found.length ? found : nothing, timeline.sources.length > 0 && sourcesView(timeline.sources));
  }

  return { node, start: () => run(load) };
}
