# What the tests need besides Slotwise's own image.

# It stands in for the official image, and reads the same variables.
FROM python:3.13-slim AS postgres
RUN mkdir -p /etc/postgresql-common/createcluster.d \
    && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.d/none.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql-17 \
    && install --directory --owner postgres --mode 700 /var/lib/postgresql/data
ENV PATH=/usr/lib/postgresql/17/bin:$PATH PGDATA=/var/lib/postgresql/data
COPY postgres.sh /usr/local/bin/
USER postgres
ENTRYPOINT ["postgres.sh"]

# The virtual machine's disk, from the image that already has the package lists. Its kernel needs no
# modules, and so no initial RAM disk.
FROM postgres:17 AS machine
USER root
RUN DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends systemd \
    && cd /tmp \
    && apt-get download $(apt-cache depends linux-image-cloud-amd64 | sed -n 's/ *Depends: //p') \
    && dpkg --fsys-tarfile linux-image-*.deb | tar --extract --directory / ./boot \
    && rm linux-image-*.deb
COPY --from=slotwise /opt/slotwise /opt/slotwise
