# One image for every role. For bots, build on it and add the tools that your tasks need.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/slotwise \
    && /opt/slotwise/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[s3]'

FROM python:3.13-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home slotwise \
    && install --directory --owner slotwise --mode 700 /keys \
    && install --directory --owner slotwise /trust
COPY --from=build /opt/slotwise /opt/slotwise
ENV PATH=/opt/slotwise/bin:$PATH
USER 10001:10001
WORKDIR /home/slotwise
# The API, the backend and the dashboard.
EXPOSE 7470 7471 7472
ENTRYPOINT ["tini", "--"]
CMD ["slotwise", "--help"]
