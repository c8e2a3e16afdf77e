/* cuda-bindings takes one symbol from the driver, and asks it for all the others. libcuda.py supplies the answers. */

enum { NOT_FOUND = 500, NOT_SUPPORTED = 801 };

void *(*sametoken_look_up)(const char *name, int version);

static int not_supported(void) { return NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    if (status) *status = !sametoken_look_up;
    *function = 0;
    if (!sametoken_look_up) return NOT_FOUND;
    *function = sametoken_look_up(name, version);
    if (!*function) *function = (void *)not_supported;
    return 0;
}
