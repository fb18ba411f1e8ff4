/** Gets a route of a node that was started with `--metrics-addr`. */
export async function route(node, path, options) {
  const [{ address }] = node.logs('listening for scrapes');
  const response = await fetch(`http://${address}${path}`, options);
  return { status: response.status, type: response.headers.get('content-type'), text: await response.text() };
}

/** A node's samples, each under its name and labels as the scrape spells them. */
export async function scrape(node) {
  const { text } = await route(node, '/metrics');
  return Object.fromEntries([...text.matchAll(/^([^#\s].*) (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]));
}
