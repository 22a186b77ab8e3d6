apiVersion: apps/v1
kind: Deployment
metadata:
  name: tightrein-worker
spec: # scaling.yaml sets the replicas
  selector:
    matchLabels: {app.kubernetes.io/name: tightrein, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tightrein, app.kubernetes.io/component: worker}
    spec:
      terminationGracePeriodSeconds: 120 # above the drain (20 s) and a write's timeout (60 s) together
      enableServiceLinks: false # or a Service named tightrein would set TIGHTREIN_PORT
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: worker
          image: my-agents
          args: [worker, app.py, --slots, "50", --drain, "20"]
          env:
            - name: TIGHTREIN_DB # named, so that a pod without it stops and does not start a journal of its own
              valueFrom:
                secretKeyRef: {name: tightrein, key: TIGHTREIN_DB}
          envFrom:
            - secretRef: {name: tightrein}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
