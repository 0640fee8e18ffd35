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
      initContainers:
        # torchrun hosts the rendezvous only if the name resolves to its own pod when it starts, and the other
        # pods try to reach it for only a minute. So each pod first waits for what it needs.
        - name: wait-for-rendezvous
          image: &image meshlaunch  # where you pushed it
          command:
            - python
            - -c
            - |
              import os, socket, sys, time

              host, port, minutes = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
              deadline = time.monotonic() + 60 * minutes
              while time.monotonic() < deadline:
                  try:
                      if os.environ["JOB_COMPLETION_INDEX"] != "0":
                          socket.create_connection((host, port), timeout=5).close()
                          sys.exit()
                      if os.environ["POD_IP"] in [entry[4][0] for entry in socket.getaddrinfo(host, port)]:
                          sys.exit()
                      print(f"Waiting for {host}, which still names an earlier pod")
                  except OSError as error:
                      print(f"Waiting for {host}: {error}")
                  time.sleep(2)
              sys.exit(f"{host} was not ready after {minutes:g} minutes. Check the Service and the first pod.")
          args: [meshlaunch-0.meshlaunch, "29400", "30"]
          env:
            - &pod_ip
              name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
      containers:
        - name: trainer
          image: *image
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
            - run.device=cuda  # so that a pod with no working GPU fails, and does not train on its CPUs
          env:
            - *pod_ip
            - name: PET_RDZV_CONF  # how long torchrun waits for pods that are not scheduled yet
              value: join_timeout=1800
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
              # For InfiniBand or RoCE, add your cluster's RDMA resource here.
          volumeMounts:
            - name: shm
              mountPath: /dev/shm  # NCCL needs more than the default 64 MB
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
