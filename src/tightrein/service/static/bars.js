// A stacked bar chart, as a list, so that it fits any width and can be read aloud.
import { h } from "./dom.js";

/** `series` holds [class, name]. A column has a `label`, perhaps a `short` one, and `values` by series. */
export function bars(series, columns, format) {
  const most = Math.max(...columns.map(({ values }) => values.reduce((sum, each) => sum + each))) || 1;
  const unit = 10 ** Math.floor(Math.log10(most));
  const top = unit * [1, 2, 3, 4, 6, 8, 10].find((times) => times * unit >= most * 0.999999);
  const few = columns.length <= 8;
  const labels = few ? columns.map(({ label, short }) => short ?? label) : [columns[0].label, columns.at(-1).label];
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
    h(".scale", { "aria-hidden": "true" }, [top, top / 2, 0].map((mark) => h("span", format(mark)))),
    h("ol.bars", { onpointerleave: (event) => event.pointerType === "mouse" && reading.replaceChildren() },
      columns.map(column)),
    h(few ? ".ends.each" : ".ends", { "aria-hidden": "true" }, labels.map((label) => h("span", label))),
    legend, reading);
}
