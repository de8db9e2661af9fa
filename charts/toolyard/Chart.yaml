apiVersion: v2
name: toolyard
description: One MCP endpoint for a team's shells, files, durable jobs and sandboxed code runs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
