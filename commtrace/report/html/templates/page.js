const textOrder = new Intl.Collator("en", { numeric: true });

// Figures sort largest first on the first click. Unknown ones stay at the bottom either way.
function sortBy(heading) {
  const isFigure = heading.classList.contains("figure");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : isFigure;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const body = heading.closest("table").tBodies[0];
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: isFigure ? cell.dataset.number : cell.textContent };
  });
  keyed.sort((a, b) => {
    if (!a.key || !b.key) return !a.key - !b.key;
    return (descending ? -1 : 1) * (isFigure ? a.key - b.key : textOrder.compare(a.key, b.key));
  });
  body.append(...keyed.map(({ row }) => row));
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
}

const charts = JSON.parse(document.getElementById("charts").textContent);
const config = { responsive: true, displaylogo: false, showSendToCloud: false };
for (const place of document.querySelectorAll("[data-chart]")) {
  const { data, layout } = charts[place.dataset.chart];
  Plotly.newPlot(place, data, layout, config);
}
