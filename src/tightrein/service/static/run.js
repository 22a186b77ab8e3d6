// One run: what was asked, each step, what it cost, and how it ended.
import { get, post, watch } from "./api.js";
import { bars } from "./bars.js";
import { decisions } from "./decisions.js";
import { h, put, show, sync } from "./dom.js";
import { graph } from "./graph.js";
import { badge, card, facts, heading, loading, problem, prose, readable, runLink, tile } from "./parts.js";
import { step } from "./steps.js";
import { duration, moment, money, number, t } from "./words.js";

const LIMITS = {
  steps: t("It reached its limit of steps."), tokens: t("It reached its limit of tokens."),
  cost: t("It reached its limit of cost."), time: t("It reached its limit of time."),
  loop: t("It was going in circles."),
};

/** A token that may only submit gets the API's account of a run, which has no requests. */
const summarised = (run) => ({
  ...run, cost: run.cost?.text, steps: run.calls, count: run.calls.length, context: [],
  text: run.status !== "waiting" && run.text,
});

export function runPage({ id, query: { scope }, signal, may }) {
  const [state, actions, trouble, body] = [h("span.push"), h("div"), h(".stack"), h(".stack", loading())];
  const [tiles, asked, ending, side, steps] = [h("div"), h("div"), h(".stack"), h(".stack"), h("ol.steps")];
  const waiting = decisions(() => refresh());
  const earlier = h("button", { onclick: () => refresh((start = Math.max(start - 200, 1))) }, t("Show earlier steps"));
  const timeline = card(t("Timeline"), earlier, steps);
  const story = h(".stack", asked, waiting.node, ending, timeline);
  let drawn, start;

  const refresh = watch(signal, 1, body, async () => {
    const run = may("approve")
      ? await get("console/runs/_", { id, scope, start, seen: start === drawn?.start && drawn?.version }, signal)
      : summarised(await get("runs/_", { id, scope }, signal));
    if (run) draw(run);
    if (may("approve") && !drawn.fixed) await waiting.update(drawn.pending.filter(({ kind }) => kind !== "timer"));
  });

  function draw(run) {
    [drawn, start] = [run, Math.min(start ?? Infinity, run.start)]; // so a new step pushes out no old one
    if (!tiles.isConnected) put(body, h(".columns", story, h(".stack", tiles, side)));
    const { status, reason, text, input, agent, session, parent, created, context, path } = run;
    show(state, status, badge);
    show(actions, !run.fixed && status, buttons);
    show(tiles, [run.cost, run.budget, run.count, run.usage, run.seconds], totals);
    show(asked, { input, agent, session, parent, created, scope: run.scope }, request);
    show(ending, text && status !== "cancelled" && { status, reason, text }, answer);
    show(side, { context, shape: run.graph, path, status }, pictures);
    sync(steps, run.steps, ({ key }) => key, (item) => step(run, item));
    [earlier.hidden, timeline.hidden] = [!(run.start > 1), !run.count];
  }

  async function act(action) {
    put(trouble, await post(`runs/_/${action}`, { id, scope }).then(() => null, problem));
    refresh();
  }
  const cancel = () => confirm(t("Cancel this run? What it has already done stays done.")) && act("cancel");
  const buttons = (status) => h(".row",
    may("submit") && ["failed", "stopped"].includes(status) &&
      h("button", { onclick: () => act("resume") }, t("Resume")),
    ["queued", "running", "waiting", "failed"].includes(status) &&
      h("button.danger", { onclick: cancel }, t("Cancel run")));
  return [heading(prose(id), state, actions), trouble, body];
}

const totals = ([cost, budget, count, { input_tokens: input = 0, output_tokens: output = 0 }, seconds]) =>
  h(".tiles",
    tile(t("Cost"), money(cost), budget && t("Budget {0}", money(budget))),
    count > 0 && tile(t("Steps"), number(count)), // none may only mean that they are held back
    tile(t("Tokens"), number(input + output), t("{0} in, {1} out", number(input), number(output))),
    seconds != null && tile(t("Working time"), duration(seconds)));

const request = ({ input, agent, scope, session, parent, created }) =>
  card(t("Request"), h(".quote", readable(input)),
    facts(agent, scope && [t("Scope"), " ", prose(scope)],
      session && [t("Conversation"), " ", prose(session)], moment(created),
      parent && h("a", { href: runLink({ id: parent, scope }) }, t("Part of {0}", parent))));

const answer = ({ status, reason, text }) =>
  card(status === "done" ? t("Answer") : t("How it ended"),
    reason && status !== "failed" && h("p.note", prose(Object.hasOwn(LIMITS, reason) ? LIMITS[reason] : reason)),
    h(status === "failed" ? ".problem" : "div", readable(text)));

function pictures({ context, shape, path, status }) {
  const stride = Math.ceil(context.length / 60); // a long run shows the largest request of each stretch
  const columns = Array.from({ length: context.length && Math.ceil(context.length / stride) }, (_, index) => {
    const stretch = context.slice(index * stride, (index + 1) * stride);
    const [key, size, cached] = stretch.reduce((most, each) => (each[1] > most[1] ? each : most));
    return { label: t("Step {0}", key), short: context.length > 4 ? key : undefined, values: [cached, size - cached] };
  });
  return h(".stack",
    shape && card(t("Path"), graph({ shape, path, status })),
    columns.length > 0 &&
      card(t("Context, in tokens"), bars([["pale", t("Cached")], ["spent", t("Full price")]], columns, number)));
}
