# One run on two nodes of eight GPUs, with no shared disk. A pod that is replaced goes on from the bucket.
apiVersion: v1
kind: Service
metadata:
  name: meshlaunch
spec:
  clusterIP: None  # which gives each pod a name, such as meshlaunch-0.meshlaunch
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: meshlaunch
---
apiVersion: batch/v1
kind: Job
metadata:
  name: meshlaunch
spec:
  completionMode: Indexed
  completions: 2  # this, parallelism and --nnodes are the number of nodes
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore  # a pre-emption does not count against the limit
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      subdomain: meshlaunch
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # for a step and a save
      containers:
        - name: trainer
          image: meshlaunch  # where you pushed it
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --max-restarts=3
            - --rdzv-backend=c10d
            - --rdzv-id=meshlaunch
            - --rdzv-endpoint=meshlaunch-0.meshlaunch:29400
            - --local-addr=$(POD_IP)
            - -m
            - launcher
          args:
            - model=llama3_1b
            - mesh=hsdp
            - data=files
            - data.path=s3://bucket/corpus/
            - run.dir=s3://bucket/runs/1b
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: GLOO_SOCKET_IFNAME
              value: eth0
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE  # or a new pod could not join the others
              value: "1"
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "280"
          envFrom:
            - secretRef:
                name: meshlaunch  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, HF_TOKEN, WANDB_API_KEY
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shm
              mountPath: /dev/shm  # NCCL needs more than the default 64 MB
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
