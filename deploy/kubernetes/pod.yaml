# What workers and gateways have in common.
apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      automountServiceAccountToken: false
      # A Service would otherwise add variables that begin with HANDRAIL_ or TEMPORAL_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: migrate
          image: handrail
          command: [handrail, store, migrate]
          envFrom:
            - configMapRef: {name: handrail}
            - secretRef: {name: handrail-env}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: handrail
          image: handrail
          envFrom:
            - configMapRef: {name: handrail}
            - secretRef: {name: handrail-env}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
