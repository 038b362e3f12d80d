#!/bin/sh
# Makes an authority and one certificate for a cluster and its users, valid for a year.
# Whoever holds key.pem can run code on the cluster.
set -eu
directory=${1:?usage: make-certificates.sh DIRECTORY}
umask 077
mkdir "$directory"
cd "$directory"
new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365"
$new -subj /CN=daskdep-authority -keyout ca.key -out ca.pem \
    -addext keyUsage=critical,keyCertSign
$new -subj /CN=daskdep -CA ca.pem -CAkey ca.key -keyout key.pem -out cert.pem \
    -addext basicConstraints=critical,CA:FALSE
rm ca.key
