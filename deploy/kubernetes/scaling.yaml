apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tightrein-worker
spec:
  scaleTargetRef: {name: tightrein-worker}
  minReplicaCount: 1 # the query does not count timers, expiries or webhooks that are due
  maxReplicaCount: 10
  triggers:
    - type: postgresql
      authenticationRef: {name: tightrein}
      metadata:
        # The queue's depth, and the runs at work, so that busy workers are not scaled away.
        query: >-
          SELECT (SELECT count(*) FROM runs WHERE due IS NOT NULL AND status = 'queued')
          + (SELECT count(*) FROM runs WHERE served = 1 AND owner IS NOT NULL)
        targetQueryValue: "40" # for each worker, of its 50 slots
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: tightrein
spec:
  secretTargetRef:
    - {parameter: connection, name: tightrein, key: TIGHTREIN_DB}
