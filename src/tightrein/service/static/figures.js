// The page of cost and success charts.
import { get, watch } from "./api.js";
import { bars } from "./bars.js";
import { h, show } from "./dom.js";
import { card, choice, empty, exact, facts, heading, loading, tile } from "./parts.js";
import { STATUSES, duration, locale, moment, money, number, percent, t } from "./words.js";

const ENDINGS = ["done", "handed_off", "stopped", "failed", "cancelled"];
const written = (day, how) => new Date(`${day}T00:00`).toLocaleDateString(locale, how);

export function figuresPage({ query, go, signal }) {
  const [days, body] = [query.days ?? "7", h("div", loading())];
  const periods = [["1", t("Today")], ["7", t("Last 7 days")], ["30", t("Last 30 days")], ["90", t("Last 90 days")]];
  watch(signal, 10, body, async () => show(body, await get("console/figures", { days }, signal), draw));
  return [heading(t("Cost and success"), choice(t("Period"), periods, days, (days) => go({ days }))), body];
}

function draw({ report, days, caps, at }) {
  const cash = (amount) => money(amount, report.currency);
  const standing = caps.length > 0 && card(t("Standing budgets"), caps.map(cap));
  if (!report.runs) return h(".stack", h(".card", empty(t("No runs in this period"))), standing);
  const columns = (values) => days.map((name) => ({
    label: written(name, { month: "short", day: "numeric" }),
    short: days.length === 7 ? written(name, { weekday: "short" }) : undefined,
    values: values(report.by.day.find((day) => day.name === name)),
  }));
  const saved = report.savings.reduce((sum, { cost }) => sum + (cost ?? 0), 0);
  const { estimated, unpriced_models: unpriced, run_seconds: seconds } = report;
  return h(".stack",
    h(".tiles",
      tile(t("Spent"), cash(report.cost), report.cost != null && t("{0} a run", cash(report.cost / report.runs))),
      tile(t("Runs"), number(report.runs), t("{0} waiting", number(report.statuses.waiting))),
      tile(t("Success rate"), percent(report.success_rate), t("{0} handed off", number(report.hand_offs))),
      seconds && tile(t("Median time"), duration(seconds.p50), t("95% within {0}", duration(seconds.p95))),
      saved > 0 && tile(t("Saved"), cash(saved))),
    unpriced.length > 0 && h("p.note", t("Left out, since no price is known: {0}", unpriced.join(", "))),
    estimated.cost > 0 && h("p.note", t("Up to {0} more for calls with no usage report", cash(estimated.cost))),
    h(".columns.even",
      card(t("Cost by day"), bars([["spent", t("Spent")]], columns((day) => [day?.cost ?? 0]), cash)),
      card(t("How runs ended"), bars(ENDINGS.map((name) => [name, STATUSES[name]]),
        columns((day) => ENDINGS.map((name) => day?.statuses[name] ?? 0)), number))),
    h(".columns.even",
      table(t("Agents"), [t("Runs"), t("Success rate"), t("Own cost")], report.by.agent,
        (row) => [number(row.runs), percent(row.success_rate), cash(row.cost)]),
      standing,
      table(t("Models"), [t("Calls"), t("Errors"), t("Cost")], report.by.model,
        (row) => [number(row.model_calls), number(row.model_errors), cash(row.cost)]),
      table(t("Tools"), [t("Calls"), t("Errors")], report.by.tool,
        (row) => [number(row.calls), number(row.failures)])),
    h("small", t("As of {0}", moment(at))));
}

const table = (title, columns, rows, cells) =>
  rows.length > 0 && card(title, h("table",
    h("tr", [t("Name"), ...columns].map((name) => h("th", { scope: "col" }, name))),
    rows.map((row) =>
      h("tr", [row.rest ? t("Others") : exact(row.name), ...cells(row)].map((cell) => h("td", cell))))));

function cap({ agent, scope, each, period, limit, spent, share, resets }) {
  const name = [agent, scope || (each && t("Each scope"))].filter(Boolean).join(" · ") || t("All runs");
  const tone = share >= 0.98 ? "failed" : share >= 0.8 ? "stopped" : "spent";
  return h("div",
    h(".line", h("span.push", exact(name)), t("{0} of {1}", money(spent), money(limit))),
    h(".meter", h(`i.${tone}`, { style: { width: `${Math.min(share, 1) * 100}%` } })),
    facts(period === "daily" ? t("Daily") : t("Monthly"), t("Resets {0}", moment(resets))));
}
