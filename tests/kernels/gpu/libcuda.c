/* Stands in for the NVIDIA driver. cuda-bindings asks it for each function, and gets one of fake_driver.py. */

#include <string.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
void *PyLong_AsVoidPtr(void *);
void PyErr_Print(void);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    if (!strcmp(name, "cuGetProcAddress")) { /* some releases look this one up too */
        *function = cuGetProcAddress_v2;
        return 0;
    }
    int lock = PyGILState_Ensure();
    void *module = PyImport_ImportModule("tests.kernels.gpu.fake_driver");
    void *address = module ? PyObject_CallMethod(module, "address_of", "si", name, version) : 0;
    if (!address) PyErr_Print();
    *function = address ? PyLong_AsVoidPtr(address) : 0;
    PyGILState_Release(lock);
    if (status) *status = !*function;
    return 0;
}
