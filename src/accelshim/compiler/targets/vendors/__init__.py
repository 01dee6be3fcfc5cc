"""Delegates for the compilers that come with AWS Neuron and Huawei Ascend."""
