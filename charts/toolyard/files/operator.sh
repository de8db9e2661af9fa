#!/bin/sh
# `toolyard` with the operator's NATS user: kubectl exec deploy/toolyard-jobs -- operator user list
NATS_URL=$OPERATOR_NATS_URL TOOLYARD_LOG_FORMAT=text exec toolyard "$@"
