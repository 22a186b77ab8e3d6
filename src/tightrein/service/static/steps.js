// A run's steps, as a timeline.
import { about, get } from "./api.js";
import { h } from "./dom.js";
import { badge, exact, facts, fold, pair, plain, prose, readable, runLink } from "./parts.js";
import { OUTCOMES, duration, moment, money, number, t } from "./words.js";

const ROLES = {
  instructions: t("Instructions"), user: t("User"), model: t("Model"), tool: t("Tool result"), reply: t("Reply"),
};

export const step = (run, item) => ("model" in item ? modelStep(run, item) : callStep(run, item));
const detail = (run, key) => get("console/runs/_/step", { ...about(run), key });
const inside = (run, items) => items.length > 0 && h("ol.steps", items.map((item) => step(run, item)));

function modelStep(run, { key, at, model, rule, text, calls, usage, cost, seconds, errors, note, answered }) {
  const title = /^\d+$/.test(key) ? t("Step {0}", key) : /^\d+w$/.test(key) ? t("Wrap-up") : t("Housekeeping");
  const tokens = t("{0} in, {1} out", number(usage.input_tokens ?? 0), number(usage.output_tokens ?? 0));
  const price = usage.estimated ? t("{0} at most", money(cost)) : money(cost);
  return h(`li.step.${answered ? "model" : errors.length ? "failed" : "running"}`,
    h(".line", h("strong", title),
      rule ? facts(t("Answered by a rule")) : facts(model, tokens, price, seconds >= 0.05 && duration(seconds)),
      h("time", moment(at))),
    errors.map((error) => h("p.problem", prose(error))),
    text && h(".said", readable(text)),
    !rule && fold(key, t("What the model was sent"), async () => request(key, await detail(run, key))),
    inside(run, calls),
    note && h("p.note", prose(note)));
}

function request(key, { messages, tools, body, exact: same }) {
  const rows = messages.filter(({ text }) => text).map(({ role, text }) => pair(ROLES[role], prose(text)));
  const proof = same ? t("Exact request, checked against its recorded digest") : t("Rebuilt request, unchecked");
  return h(".request", { tabindex: 0 },
    h("dl.values", tools.length > 0 && pair(t("Tools"), tools.join(", ")), rows),
    fold(`${key} body`, proof, async () => h("code", exact(body))));
}

function callStep(run, { key, at, tool, effect, status, result, seconds, child, calls = [], cut, ...call }) {
  const decision = call.verdict && [OUTCOMES[call.verdict], call.decided_by].filter(Boolean).join(" · ");
  const [title, given] =
    effect === "question" ? [t("Question"), prose(call.arguments.question)]
    : effect === "timer" ? [t("Pause"), t("Until {0}", moment(+call.arguments.until))]
    : [h("code", tool), Object.keys(call.arguments).length > 0 && plain(call.arguments)];
  const whole = async () => {
    const full = await detail(run, key);
    return h(".request", { tabindex: 0 }, plain(full.arguments), full.result && h(".result", readable(full.result)));
  };
  const below = async () => {
    const own = await get("console/runs/_", { id: child.id, scope: run.scope });
    return [inside(own, own.steps), h("a", { href: runLink(own) }, t("Open this run"))];
  };
  return h(`li.step.${status}`,
    h(".line", h("strong", title), badge(status),
      facts(decision, child && money(child.cost), seconds >= 0.05 && duration(seconds)), at && h("time", moment(at))),
    given && h(".given", given),
    inside(run, calls),
    result && h(".result", readable(result)),
    cut && fold(key, t("Show in full"), whole),
    child && fold(`${key} child`, t("Its own steps"), below));
}
