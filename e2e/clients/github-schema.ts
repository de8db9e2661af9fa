// Runs a GraphQL request on GitHub's published schema, with the stand-in's answer as the data, and prints the result.
// Usage: github-schema.ts REQUEST ANSWER
import { schema } from "@octokit/graphql-schema";
import { buildClientSchema, graphql, type IntrospectionQuery } from "graphql";

const [request, answer] = process.argv.slice(2).map((text) => JSON.parse(text));
const result = await graphql({
  schema: buildClientSchema(schema.json as unknown as IntrospectionQuery),
  source: request.query,
  variableValues: request.variables,
  rootValue: answer.data,
  typeResolver: (value) => ("databaseId" in value ? "User" : "Issue"),
});
console.log(JSON.stringify(result));
