// Small charts without axes, on uPlot. Their colours come from page.css, so they follow the theme.

const charts = new WeakMap();
const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect: { width, height } } of entries) {
    if (!target.isConnected) {
      charts.get(target).destroy();
      resizing.unobserve(target);
    } else if (width) {
      charts.get(target).setSize({ width, height });
    }
  }
});

// Draws `lines` of values at `times`, between the times in `span`, from 0 up to `top` or to the largest value.
export function draw(element, times, lines, span, top) {
  if (!charts.has(element)) {
    charts.set(element, create(element, lines.length));
    resizing.observe(element);
  }
  const chart = charts.get(element);
  chart.batch(() => {
    chart.setData([times, ...lines], false);
    chart.setScale("x", { min: span[0], max: span[1] });
    chart.setScale("y", { min: 0, max: top || 1.15 * Math.max(...lines.flat()) || 1 });
  });
}

function create(element, count) {
  const color = (name) => getComputedStyle(element).getPropertyValue(name).trim();
  const line = (name, filled) => ({
    stroke: () => color(name),
    fill: filled ? () => `${color(name)}22` : undefined,
    width: 1.5,
    points: { show: false },
  });
  const options = {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [2, 0, 1, 0],
    axes: [{ show: false }, { show: false }],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false }, y: { auto: false } },
    series: [{}, line("--line", true), line("--tail", false)].slice(0, 1 + count),
  };
  element.setAttribute("aria-hidden", "true"); // the figure above it says the same
  return new uPlot(options, [], element);
}
