// The map of tokens. Tokens reach the page through textContent and fillText alone.
"use strict";
const points = JSON.parse(document.getElementById("data").textContent)
  .map(([token, x, y, neighbors]) => ({ token, x, y, neighbors }));
const byToken = new Map(points.map((point) => [point.token, point]));
const [canvas, search, statusLine, list] = ["map", "search", "status", "neighbors"]
  .map((id) => document.getElementById(id));
const view = { zoom: 1, x: 0, y: 0 };
let chosen = null;

function place(point) {
  return [
    (20 + point.x * (canvas.clientWidth - 90)) * view.zoom + view.x,
    (20 + point.y * (canvas.clientHeight - 40)) * view.zoom + view.y,
  ];
}

function draw() {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  const near = new Set(chosen ? chosen.neighbors.map(([token]) => byToken.get(token)) : []);
  const labels = [];
  // The chosen token and its neighbours claim room for their labels first, then the most frequent.
  for (const point of new Set([chosen, ...near, ...points].filter(Boolean))) {
    const [x, y] = place(point);
    const marked = point === chosen || near.has(point);
    pen.fillStyle = style.getPropertyValue(point === chosen ? "--accent" : marked ? "--near" : "--soft");
    pen.font = `${marked ? "bold 13" : "11"}px system-ui, sans-serif`;
    pen.globalAlpha = marked ? 1 : 0.4;
    pen.beginPath();
    pen.arc(x, y, marked ? 3.5 : 1.6, 0, 2 * Math.PI);
    pen.fill();
    const text = point.token.slice(0, 30);
    const right = x + 8 + pen.measureText(text).width;
    if (labels.every(([x0, x1, y0]) => right < x0 || x > x1 || Math.abs(y - y0) > 12)) {
      labels.push([x, right, y]);
      pen.globalAlpha = 1;
      pen.fillText(text, x + 5, y + 4);
    }
  }
}

function choose(point, otherwise = "") {
  chosen = point;
  statusLine.textContent = point ? `Nearest to ${point.token}` : otherwise;
  list.replaceChildren(...(point ? point.neighbors : []).map(([token, cosine]) => {
    const [item, name, value] = ["li", "span", "span"].map((kind) => document.createElement(kind));
    name.textContent = token;
    value.textContent = cosine.toFixed(3);
    item.append(name, value);
    if (byToken.has(token)) {
      item.className = "mapped";
      item.onclick = () => choose(byToken.get(token));
    }
    return item;
  }));
  draw();
}

search.oninput = () => {
  const text = search.value.trim();
  const found = text && (byToken.get(text) ??
    points.find((point) => point.token.toLowerCase().startsWith(text.toLowerCase())));
  Object.assign(view, { zoom: 1, x: 0, y: 0 });
  choose(found || null, text && `Not among these ${points.length} tokens. Try rayvec neighbors.`);
};

canvas.onwheel = (event) => {
  event.preventDefault();
  const factor = Math.min(40, Math.max(1, view.zoom * Math.exp(-event.deltaY / 400))) / view.zoom;
  view.x = event.offsetX - (event.offsetX - view.x) * factor;
  view.y = event.offsetY - (event.offsetY - view.y) * factor;
  view.zoom *= factor;
  draw();
};

let dragged = 0;
canvas.onpointerdown = () => { dragged = 0; };
canvas.onpointermove = (event) => {
  if (!event.buttons) return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  view.x += event.movementX;
  view.y += event.movementY;
  draw();
};
canvas.onclick = (event) => {
  if (dragged > 4) return;
  const distance = (point) => {
    const [x, y] = place(point);
    return Math.hypot(x - event.offsetX, y - event.offsetY);
  };
  choose(points.reduce((best, point) => (distance(point) < distance(best) ? point : best)));
};

window.onresize = draw;
choose(points[Math.floor(points.length / 4)]);
