# The daemon, ucmctl and the proxy. Engines install ucmd in their own images.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
ARG EXTRAS=proxy,s3,valkey
RUN apt-get update -qq && apt-get install -qq --no-install-recommends g++
COPY . /source
RUN python3 -m venv --without-pip /opt/ucmd \
 && python3 -m pip --python /opt/ucmd/bin/python install --no-cache-dir "/source[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/ucmd /opt/ucmd
RUN install -d -o 10001 -g 10001 /run/ucmd
ENV PATH=/opt/ucmd/bin:$PATH UCM_SOCKET=/run/ucmd/ucmd.sock
USER 10001:10001
CMD ["ucmd"]
