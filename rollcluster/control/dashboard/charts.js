// Charts of the last few minutes, with a scale and clock times.

import {byId, html, svg} from "./dom.js";
import {duration, figure, timeOfDay} from "./format.js";

const HEIGHT = 150;
const MARGIN = {left: 54, right: 8, top: 8, bottom: 20};
const LEAST_SECONDS = 30;
const LABEL_WIDTH = 80;  // the room that a clock time needs
const TIME_STEPS = [10, 15, 30, 60, 120, 300];

// A sample of `traffic` is a time, the requests and errors so far, and two percentiles.
export function charts(status, traffic) {
  const rate = column => traffic.slice(1).map((sample, i) => {
    const before = traffic[i];
    return [sample[0], (sample[column] - before[column]) / (sample[0] - before[0])];
  });
  const percentile = column => traffic.map(sample => [sample[0], sample[column] ?? null]);
  const end = status.time, start = Math.min(traffic[0]?.[0] ?? end, end - LEAST_SECONDS);
  return html("div", {id: "charts"},
    chart({
      id: "rate-chart", title: "Requests per second", start, end, least: 1, format: figure,
      // The errors are drawn last and filled, so they show even when every request fails.
      series: [
        {name: "all", tone: "busy", points: rate(1)},
        {name: "5xx", tone: "bad", points: withoutLulls(rate(2)), isFilled: true},
      ],
    }),
    chart({
      id: "latency-chart", title: "Latency", start, end, least: 0.001, format: duration,
      series: [
        {name: "median", tone: "busy", points: percentile(3)},
        {name: "p99", tone: "second", points: percentile(4)},
      ],
    }));
}

// No red is drawn while nothing fails, but each burst rises from zero and returns to it.
function withoutLulls(points) {
  const isLull = i => [i - 1, i, i + 1].every(near => !points[near]?.[1]);
  return points.map(([time, value], i) => [time, isLull(i) ? null : value]);
}

function chart({id, title, start, end, least, format, series}) {
  const width = byId(id)?.querySelector("svg").clientWidth || 480;
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const values = series.flatMap(({points}) => points.map(([, value]) => value ?? 0));
  const levels = scale(Math.max(least, ...values));
  const x = time => left + (right - left) * (time - start) / (end - start);
  const y = value => bottom - (bottom - MARGIN.top) * value / levels.at(-1);

  const level = value => svg("g", {class: "level"},
    svg("line", {x1: left, x2: right, y1: y(value), y2: y(value)}),
    svg("text", {x: left - 6, y: y(value) + 4, "text-anchor": "end"}, value ? format(value) : "0"));
  const tick = time => svg("g", {class: "time"},
    svg("line", {x1: x(time), x2: x(time), y1: MARGIN.top, y2: bottom + 4}),
    svg("text", {x: x(time), y: HEIGHT - 3, "text-anchor": "middle"}, timeOfDay(time)));
  const plot = ({name, tone, points, isFilled}) => {
    const runs = unbroken(points).map(run => run.map(([time, value]) => [x(time), y(value)]));
    const outline = run => `M${run[0][0]},${bottom} L${run.join(" ")} V${bottom}`;
    return svg("g", {class: tone, "data-key": name},
      isFilled && svg("path", {class: "area", d: runs.map(outline).join(" ")}),
      svg("path", {d: runs.map(run => `M${run.join(" ")} h0`).join(" ")}));  // h0 shows a lone point
  };
  const ticks = roundTimes(start, end, (right - left) / LABEL_WIDTH);
  return html("section", {id},
    html("h2", {}, title, series.map(({name, tone}) => html("small", {class: `legend ${tone}`}, `━ ${name}`))),
    svg("svg", {height: HEIGHT, role: "img", "aria-label": title},
      levels.map(level), ticks.filter(time => x(time) < width - LABEL_WIDTH / 3).map(tick), series.map(plot)));
}

// Round values from 0 to at least `highest`.
function scale(highest) {
  const magnitude = 10 ** Math.floor(Math.log10(highest / 4));
  const step = [1, 2, 5, 10].map(n => n * magnitude).find(step => 4 * step >= highest);
  return Array.from({length: Math.ceil(highest / step) + 1}, (_, i) => i * step);
}

function roundTimes(start, end, most) {
  const step = TIME_STEPS.find(step => (end - start) / step <= most) ?? Math.ceil((end - start) / most / 60) * 60;
  const times = [];
  for (let time = Math.ceil(start / step) * step; time <= end; time += step) times.push(time);
  return times;
}

// A line breaks where there is no value.
function unbroken(points) {
  const runs = [[]];
  for (const point of points) {
    if (point[1] === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter(run => run.length > 0);
}
