FROM python:3.11-slim AS build
ARG EXTRAS=notify,postgres
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/tightrein && /opt/tightrein/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/tightrein /opt/tightrein
RUN useradd --uid 10001 --create-home tightrein && install -d -o tightrein -m 700 /data
ENV PATH=/opt/tightrein/bin:$PATH PYTHONUNBUFFERED=1 TIGHTREIN_HOST=0.0.0.0 TIGHTREIN_PORT=8000 TIGHTREIN_DB=/data/runs.db
USER 10001
# Mount your agents here, or copy them in an image made FROM this one.
WORKDIR /app
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TIGHTREIN_PORT'])); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tightrein"]
CMD ["serve", "app.py"]
