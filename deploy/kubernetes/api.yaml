apiVersion: apps/v1
kind: Deployment
metadata:
  name: tightrein-api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tightrein, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tightrein, app.kubernetes.io/component: api}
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
        - name: api
          image: my-agents
          args: [serve, app.py, --slots, "0"]
          env:
            - name: TIGHTREIN_DB # named, so that a pod without it stops and does not start a journal of its own
              valueFrom:
                secretKeyRef: {name: tightrein, key: TIGHTREIN_DB}
            - name: TIGHTREIN_TOKEN
              valueFrom:
                secretKeyRef: {name: tightrein, key: TIGHTREIN_TOKEN}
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
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # not /healthz: a restart does not mend the database
            tcpSocket: {port: http}
          lifecycle:
            preStop: # until the Service has stopped sending it requests
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: tightrein
spec:
  selector: {app.kubernetes.io/name: tightrein, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 80, targetPort: http}
