# Handrail and one project. From the root of the checkout:
#   docker build -f deploy/Dockerfile --build-context project=deploy/project -t handrail:0.1.0 .
FROM python:3.11.14-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH

FROM base AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY . /src
RUN python -m venv /opt/venv && pip install --constraint /src/constraints.txt "/src[postgres]"
COPY --from=project . /srv/project
WORKDIR /srv/project
# A project's local state and secrets stay behind in this stage.
RUN rm -rf .handrail .env .venv .git && chmod -R a+rX . && \
    if [ -f requirements.txt ]; then pip install --requirement requirements.txt; fi

FROM base
COPY --from=build /opt/venv /opt/venv
COPY --from=build /srv/project /srv/project
COPY --chmod=644 deploy/health.py /srv/health.py
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home handrail && \
    install -d -o handrail -g handrail -m 700 /srv/project/.handrail
ENV PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /srv/project
EXPOSE 8321
CMD ["handrail", "worker"]
