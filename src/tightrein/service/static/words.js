// The language, and numbers and times as it writes them. A phrase is its own English.
import chinese from "./chinese.js";

export const language = localStorage.getItem("tightrein.language") ?? (/^zh/i.test(navigator.language) ? "zh" : "en");
export const locale = language === "zh" ? "zh-CN" : /^en/i.test(navigator.language) ? navigator.language : "en";

export function switchLanguage() {
  localStorage.setItem("tightrein.language", language === "zh" ? "en" : "zh");
  location.reload();
}

export const t = (phrase, ...values) =>
  ((language === "zh" && chinese[phrase]) || phrase).replace(/\{(\d)\}/g, (_, index) => values[index]);

export const STATUSES = {
  queued: t("Queued"), running: t("Running"), waiting: t("Waiting"), done: t("Done"),
  handed_off: t("Handed off"), stopped: t("Stopped"), failed: t("Failed"), cancelled: t("Cancelled"),
};
export const OUTCOMES = {
  ...STATUSES, ok: t("Done"), error: t("Error"), repeat: t("Not repeated"), unknown: t("Outcome unknown"),
  skipped: t("Not reached"), approved: t("Approved"), rejected: t("Rejected"), resolved: t("Confirmed"),
  retried: t("Retried"), answered: t("Answered"), refused: t("Error"),
};

export const number = (value) => value.toLocaleString(locale);
export const percent = (share) => (share == null ? "–" : share.toLocaleString(locale, { style: "percent" }));

/** Takes "$0.0123", or an amount and its currency. An unknown price is never shown as zero. */
export function money(amount, currency) {
  if (amount == null) return t("Price unknown");
  if (typeof amount === "string") return money(+amount.replace(/[$¥]/, ""), amount.includes("¥") ? "CNY" : "USD");
  const most = amount >= 1 ? 2 : amount >= 0.001 ? 4 : 6;
  const digits = amount.toLocaleString(locale, { minimumFractionDigits: 2, maximumFractionDigits: most });
  return (currency === "CNY" ? "¥" : "$") + digits;
}

export function duration(seconds) {
  const [size, unit] = seconds >= 7200 ? [3600, "hour"] : seconds >= 120 ? [60, "minute"] : [1, "second"];
  return (seconds / size).toLocaleString(locale, { style: "unit", unit, maximumFractionDigits: 1 });
}

/** Takes seconds since 1970, or ISO 8601. Today goes without its date. */
export function moment(when) {
  const date = new Date(typeof when === "number" ? when * 1000 : when);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString(locale, { ...day, hour: "numeric", minute: "2-digit" });
}
