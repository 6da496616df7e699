// The official client. It orders, and answers the question once a line on its input says to go on.
import { once } from "node:events";
import { createRequire } from "node:module";

const [folder, url, token] = process.argv.slice(2);
const require = createRequire(folder + "/");
const { Role, TaskState } = require("@a2a-js/sdk");
const { ClientFactory, DefaultAgentCardResolver, JsonRpcTransportFactory } = require("@a2a-js/sdk/client");

const fetchImpl = (address, init = {}) => {
  const headers = new Headers(init.headers);
  headers.set("Authorization", `Bearer ${token}`);
  return fetch(address, { ...init, headers });
};
const factory = new ClientFactory({
  transports: [new JsonRpcTransportFactory({ fetchImpl })],
  cardResolver: new DefaultAgentCardResolver({ fetchImpl }),
});
const client = await factory.createFromUrl(url);

const message = (value, taskId) => ({
  message: { messageId: crypto.randomUUID(), taskId, role: Role.ROLE_USER, parts: [{ content: { $case: "text", value } }] },
});
const report = (status, parts) => console.log(JSON.stringify([TaskState[status.state], parts[0].content.value]));

let last;
for await (const event of client.sendMessageStream(message("tea"))) last = event.payload.value;
report(last.status, last.status.message.parts);

await once(process.stdin, "data");
const task = await client.sendMessage(message("Oslo", last.taskId ?? last.id));
report(task.status, task.artifacts[0].parts);
process.exit();
