// A cell sorts by its data-value, where its text is in units.
function valueOf(cell) {
  const text = cell.dataset.value ?? cell.textContent.trim();
  const number = Number(text.replaceAll(",", ""));
  return text === "–" || text === "" ? null : Number.isNaN(number) ? text : number;
}

function sortBy(head, order) {
  for (const other of head.parentNode.cells) other.ariaSort = other === head ? order : "none";
  const sign = order === "ascending" ? 1 : -1;
  const body = head.closest("table").tBodies[0];
  const keyed = [...body.rows].map((row) => [valueOf(row.cells[head.cellIndex]), row]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null); // blanks stay last
    const numbers = typeof a === "number" && typeof b === "number";
    return sign * (numbers ? a - b : String(a).localeCompare(b, "en", { numeric: true }));
  });
  body.append(...keyed.map(([, row]) => row));
}

for (const table of document.querySelectorAll(".output table, .sortable")) {
  const isLong = table.tBodies[0]?.rows.length >= 10;
  if (!table.tHead || !(isLong || table.matches(".sortable"))) continue;
  for (const head of table.tHead.rows[0].cells) {
    const turn = () => sortBy(head, head.ariaSort === "ascending" ? "descending" : "ascending");
    head.ariaSort = "none";
    head.tabIndex = 0;
    head.addEventListener("click", turn);
    head.addEventListener("keydown", (event) => event.key === "Enter" && turn());
  }
}
