/* Carrying a socket's bytes as messages, without the GIL: they include heartbeats (M3).
 *
 * Each message has one part. An empty one is the last. */
#include "actor/objects.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"

enum { CHUNK_BYTES = 128 << 10 };

static void pump_out(danaus_node *node, int fd, danaus_address to) {
    danaus_bytes chunk = {.data = dn_alloc(CHUNK_BYTES, 1)};
    danaus_envelope envelope = {.nodes = &to.node,
                                .count = 1,
                                .port = to.port,
                                .parts = &chunk,
                                .part_count = 1,
                                .timeout_ns = DANAUS_FOREVER};
    danaus_status status;
    do {
        ssize_t size = TEMP_FAILURE_RETRY(recv(fd, chunk.data, CHUNK_BYTES, 0));
        chunk.size = size < 0 ? 0 : (size_t)size;
        while ((status = danaus_send(node, &envelope)) == DANAUS_EINTR)
            continue;
    } while (!status && chunk.size);
    free(chunk.data);
}

static bool send_all(int fd, const char *data, size_t size) {
    while (size) {
        ssize_t sent = TEMP_FAILURE_RETRY(send(fd, data, size, MSG_NOSIGNAL));
        if (sent < 0)
            return false;
        data += sent;
        size -= (size_t)sent;
    }
    return true;
}

static void pump_in(danaus_port *port, int fd) {
    for (bool goes_on = true; goes_on;) {
        danaus_message *message;
        danaus_status status = danaus_receive(port, DANAUS_ANY, DANAUS_FOREVER, &message);
        goes_on = status == DANAUS_EINTR;
        if (status)
            continue;
        goes_on = message->kind == DANAUS_MESSAGE && message->part_count && message->parts->size &&
                  send_all(fd, message->parts->data, message->parts->size);
        danaus_message_free(message);
    }
}

PyObject *dn_tunnel_pump_out(PyObject *Py_UNUSED(module), PyObject *args) {
    PortObject *port;
    int fd;
    danaus_address to;
    if (!PyArg_ParseTuple(args, "O&i(KK)", dn_convert_port, &port, &fd, &to.node, &to.port))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pump_out(port->node->node, fd, to);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

PyObject *dn_tunnel_pump_in(PyObject *Py_UNUSED(module), PyObject *args) {
    PortObject *port;
    int fd;
    if (!PyArg_ParseTuple(args, "O&i", dn_convert_port, &port, &fd))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    pump_in(port->port, fd);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}
