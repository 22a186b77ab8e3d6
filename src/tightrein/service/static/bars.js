// A stacked bar chart, as a list, so that it fits any width and can be read aloud.
import { h } from "./dom.js";

/** `series` holds [class, name]; each column has a `label` and one of `values` for each series. */
export function bars(series, columns, format) {
  const most = Math.max(...columns.map(({ values }) => values.reduce((sum, each) => sum + each))) || 1;
  const unit = 10 ** Math.floor(Math.log10(most));
  const top = unit * [1, 2, 3, 4, 6, 8, 10].find((times) => times * unit >= most * 0.999999);
  const middle = format(top / 2);
  const column = ({ label, values }) => {
    const parts = series.map(([, name], index) => `${name} ${format(values[index])}`);
    const told = [label, ...parts.filter((_, index) => values[index] || !index)].join(" · ");
    const bar = ([tone], index) => h(`i.${tone}`, { style: { height: `${(100 * values[index]) / top}%` } });
    return h("li", { "aria-label": told, title: told, onpointerenter: () => (reading.textContent = told) },
      series.map(bar));
  };
  const legend = h(".legend", series.length > 1 && series.map(([tone, name]) => h("span", h(`i.${tone}`), name)));
  const reading = h(".reading", { "aria-hidden": "true" });
  return h(".chart",
    h(".scale", { "aria-hidden": "true" }, [format(top), middle, format(0)].map((text) => h("span", text))),
    h("ol.bars", { onpointerleave: (event) => event.pointerType === "mouse" && reading.replaceChildren() },
      columns.map(column)),
    h(".ends", { "aria-hidden": "true" }, h("span", columns[0].label), h("span", columns.at(-1).label)),
    legend, reading);
}
